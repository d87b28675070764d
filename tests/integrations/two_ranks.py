"""What `test_frameworks_on_two_ranks` runs under torchrun: `two_ranks.py FOLDER SCENARIO...`."""

import gc
import json
import sys
import traceback
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import bucket_runs
import lightning
import stream_runs
import torch
import torch.distributed as dist
import uneven_runs
from accelerate_runs import accelerate_loop, make_accelerator
from framework_data import (
    Case,
    Forwarding,
    Net,
    Run,
    Samples,
    check_options_are_kept,
    check_resumes,
    early_work,
    have_equal_weights,
    mark,
    seed_everything,
)
from lightning.pytorch.callbacks import LambdaCallback
from lightning_runs import Marking, Module, fabric_loop, fit, make_fabric, make_trainer, save_once, shard
from transformers_runs import StockTrainer, StokerTrainer, arguments, trainer_run

import stoker
from stoker.integrations import ranks
from stoker.integrations.accelerate import prepare
from stoker.loader.options import AutoWorkers

REPLAYED = {"snapshot_every_n_steps": None}
AUTO = Case(randomness="global", workers="auto", size=8, options={"prefetch_next_epoch": True})


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def resumes(train, case, folder):
    """Also: in the first epoch the ranks see every sample between them, and none twice."""
    try:
        indices = None
        indices = check_resumes(train, case, folder).indices
    finally:
        shares = from_all_ranks(indices)
    if None not in shares:
        first_epoch = [index for share in shares for index in share[: case.size // 2]]
        assert sorted(first_epoch) == list(range(case.size))


def with_own_sampler(train, case, folder, checkpoint):
    def make_loader():
        sampler = stoker.DistributedSampler(data := Samples(case.size), seed=1)
        return stoker.DataLoader(data, 2, sampler=sampler, seed=1, batch_transform=mark)

    return train(case, folder, checkpoint, make_loader)


def batches_are_torchs(folder):
    def two_epochs(kind, set_up):
        seed_everything(0)
        loader = set_up(kind(Samples(10), 2, shuffle=True))
        return [batch["x"].tolist() for _ in range(2) for batch in loader]

    accelerator = make_accelerator()
    theirs = two_epochs(torch.utils.data.DataLoader, accelerator.prepare)
    assert two_epochs(stoker.DataLoader, partial(prepare, accelerator)) == theirs


def metrics_see_each_sample_once(folder):
    accelerator, seen = make_accelerator(), {}
    for size in (7, 9, 10):
        for shuffle in (False, True):
            loader = prepare(accelerator, stoker.DataLoader(Samples(size), 2, shuffle=shuffle, seed=0))
            parts = [accelerator.gather_for_metrics(batch["index"]) for batch in loader]
            seen[size, shuffle] = sorted(torch.cat(parts).tolist())
    assert seen == {(size, shuffle): list(range(size)) for size, shuffle in seen}


def batch_size_shows_for_deepspeed(folder):
    """It reads that from what `accelerator.prepare` is given, for a micro batch size of "auto"."""
    accelerator = make_accelerator()
    assert accelerator.prepare(prepare(accelerator, Case().loader())).batch_size == 2


def lightning_before_stoker(case, folder):
    """Lightning gives torch's loader an order that depends on the epoch alone."""

    def train(loader, *callbacks, **resume):
        make_trainer(*callbacks, max_epochs=2).fit(module := Marking(), loader, **resume)
        return from_all_ranks(Run(module.net, {}).indices)

    theirs = torch.utils.data.DataLoader(Samples(case.size), 2, shuffle=True)
    whole = train(theirs, save_once(folder / "torch", "on_train_batch_end", 4))
    first = train(
        case.loader(), save_once(folder / "ours", "on_train_batch_end", 5), ckpt_path=folder / "torch"
    )
    second = train(case.loader(), ckpt_path=folder / "ours")
    assert first == [share[8:] for share in whole] and second == [share[10:] for share in whole]


def transformers_before_stoker(case, folder):
    whole = from_all_ranks(trainer_run(case, folder, None, StockTrainer).indices)
    rest = from_all_ranks(trainer_run(case, folder, folder / "checkpoint-4").indices)
    assert sorted(rest[0][:4] + rest[1][:4]) == sorted(whole[0][8:12] + whole[1][8:12])


def lightning_first_rank_saves_alone(case, hook, folder, *, answers=True):
    """The other has gone on to a collective call, as when only the first has raised or got a signal."""

    def save(trainer, module, *args):
        if trainer.is_global_zero and len(module.net.seen) == 2 and not (folder / "saved").exists():
            with mock.patch.object(trainer.strategy, "barrier"):
                trainer.save_checkpoint(folder / "saved")

    def train(*callbacks, **resume):
        seed_everything(dist.get_rank() + 100 * bool(resume))
        trainer = make_trainer(*callbacks, max_epochs=1, accumulate_grad_batches=case.accumulation)
        trainer.fit(module := Module(), case.loader(shard=shard()), **resume)
        return Run(module.net, {})

    with nullcontext() if answers else mock.patch.multiple(ranks, _PATIENCE=0, _ANSWER_EVERY=1000):
        unbroken = train(LambdaCallback(**{hook: save}))
    resumed = train(ckpt_path=folder / "saved")
    stepped = (1 if hook == "on_before_backward" else 2) // case.accumulation * case.accumulation
    assert resumed.indices == unbroken.indices[2 * stepped :]
    assert not answers or have_equal_weights(resumed.net, unbroken.net)


def fabric_first_rank_has_more_loaders(folder):
    if not dist.get_rank():
        lightning.Fabric(accelerator="cpu", devices=1).setup_dataloaders(Case().loader())
    with mock.patch.object(ranks, "_PATIENCE", 20):
        check_resumes(fabric_loop, Case(size=4), folder)


def fabric_first_rank_saves_alone(folder):
    fabric = make_fabric()
    first, second = (fabric.setup_dataloaders(Case(randomness="global").loader()) for _ in range(2))
    next(batches := iter(first))
    if fabric.is_global_zero:
        with mock.patch.object(fabric, "barrier"), mock.patch.object(ranks, "_PATIENCE", 0):
            fabric.save(folder / "saved", {"loader": first})
    dist.barrier()
    fabric.load(folder / "saved", {"loader": second})
    assert [each["index"].tolist() for each in second] == [each["index"].tolist() for each in batches]


def lightning_rebuilds_auto(case, folder, checkpoint):
    """At each epoch, from a subclass whose signature hides the options, and which a hook has made."""

    class Data(lightning.LightningDataModule):
        loader = None

        def train_dataloader(self):
            generator = torch.Generator().manual_seed(torch.initial_seed())
            self.loader = self.loader or replace(case, options={"generator": generator}).loader(Forwarding)
            return self.loader

    run = fit(replace(case, settings={"reload_dataloaders_every_n_epochs": 1}), folder, checkpoint, Data)
    assert type(run.loader.num_workers) is AutoWorkers
    return run


def early_work_is_kept(train, case, folder):
    with early_work() as verdicts:
        train(case, folder, None)
    assert verdicts == [True, True]


def auto_on_one_rank_alone(folder):
    """It waits for no other, and the ranks still agree on their next loader."""
    for rank in range(2):
        if dist.get_rank() == rank:
            trainer = lightning.Trainer(accelerator="cpu", devices=1, logger=False, enable_progress_bar=False)
            trainer.predict(Marking(), AUTO.loader())
            lightning.Fabric(accelerator="cpu", devices=1).setup_dataloaders(AUTO.loader())
    seed_everything(dist.get_rank())
    assert len(set(from_all_ranks(make_fabric().setup_dataloaders(AUTO.loader()).seed))) == 1


def auto_without_sharding(folder):
    seed_everything(dist.get_rank())
    loader = make_fabric().setup_dataloaders(AUTO.loader(), use_distributed_sampler=False)
    assert len(set(from_all_ranks(loader.seed))) == 2


def transformers_first_rank_looks_ahead(folder):
    options = AUTO.stoker_options() | {"num_workers": "auto"}
    settings = arguments(folder, num_train_epochs=1, save_strategy="no")
    trainer = StokerTrainer(net := Net(), settings, train_dataset=AUTO.dataset(), stoker_options=options)
    if not dist.get_rank():
        trainer.get_train_dataloader()
    trainer.train()
    first, second = from_all_ranks(Run(net, {}).indices)
    assert sorted(first + second) == list(range(AUTO.size))


def unshareable_loaders_are_refused(folder):
    dealt = stoker.DataLoader(data := Samples(8), 2, sampler=stoker.DistributedSampler(data))
    for settings, loader, advice in [
        ({}, stoker.DataLoader(data, batch_size=None), "give the loader a batch_size"),
        ({"dispatch_batches": True}, dealt, "use a sampler for one rank"),
    ]:
        try:
            prepare(make_accelerator(**settings), loader)
        except ValueError as error:
            assert advice in str(error)
        else:
            raise AssertionError(f"no error that says to {advice}")


def _scenarios():
    steps, apart = {"max_steps": 6}, {"dispatch_batches": False}
    steps_apart = {**steps, "accelerator_config": apart}
    shared = {
        "seed": Case(),
        "global generators and accumulation": Case(randomness="global", accumulation=2),
        "auto": AUTO,
    }
    streams = {
        "stream": Case("stream", "global", size=8),
        "stateful stream in workers": Case("stateful", workers=1, size=8),
    }
    cases = {
        "lightning": (fit, shared | streams | {"accumulated stream": Case("stream", accumulation=2)}),
        "fabric": (fabric_loop, shared | streams),
        "accelerate": (
            accelerate_loop,
            shared
            | streams
            | {
                "seedable sampler": Case(
                    randomness="global", settings={"use_seedable_sampler": True, "data_seed": 3}
                ),
                "split batches": Case(size=8, settings={"split_batches": True}),
                "split stream": Case("stateful", size=8, settings={"split_batches": True}),
                "dispatched map": Case(randomness="global", size=8, settings={"dispatch_batches": True}),
                "stream on each rank": Case("stateful", "global", accumulation=2, settings=apart),
                "hugging face": Case("hugging face", size=8, options=REPLAYED, settings=apart),
                "auto, dispatched": replace(AUTO, settings={"dispatch_batches": True, "data_seed": 3}),
            },
        ),
        "transformers": (
            trainer_run,
            shared
            | {
                "stream": Case("stream", "global", accumulation=2, settings=steps),
                "stateful stream in workers": Case("stateful", workers=1, size=8, settings=steps),
                "hugging face": Case("hugging face", size=8, options=REPLAYED, settings=steps_apart),
            },
        ),
    }
    for name, (train, by_label) in cases.items():
        for label, case in by_label.items():
            yield f"{name}: {label}", partial(resumes, train, case)
        yield f"{name}: every option", partial(check_options_are_kept, train)
        yield f"{name}: early work", partial(early_work_is_kept, train, AUTO)
        if train is not trainer_run:
            yield (
                f"{name}: Stoker's sampler",
                partial(resumes, partial(with_own_sampler, train), Case(size=8)),
            )
    for check in (
        batches_are_torchs,
        metrics_see_each_sample_once,
        batch_size_shows_for_deepspeed,
        unshareable_loaders_are_refused,
    ):
        yield f"accelerate: {check.__name__.replace('_', ' ')}", check
    for train in (accelerate_loop, trainer_run):
        for label, settings in {"dispatched": {}, "apart": apart}.items():
            settings = {**steps, "accelerator_config": settings} if train is trainer_run else settings
            for data in ("stream", "stateful") if train is accelerate_loop else ("stream",):
                padded = Case(data, size=9, settings=settings)
                yield f"{train.__name__}: padded {data}, {label}", partial(check_resumes, train, padded)
    for randomness in ("seed", "global"):
        case = Case(randomness=randomness)
        yield f"lightning: before Stoker, {randomness}", partial(lightning_before_stoker, case)
        yield f"transformers: before Stoker, {randomness}", partial(transformers_before_stoker, case)
    alone = lightning_first_rank_saves_alone
    yield "lightning: alone in a step", partial(alone, Case("stream", "global"), "on_before_backward")
    yield "lightning: alone, accumulating", partial(alone, Case(accumulation=2), "on_before_backward")
    yield "lightning: alone after a step", partial(alone, Case(randomness="global"), "on_train_batch_end")
    yield (
        "lightning: no answer",
        partial(alone, Case(randomness="global"), "on_before_backward", answers=False),
    )
    unordered = replace(AUTO, options={"in_order": False, "prefetch_factor": 1})
    yield "lightning: no answer, auto", partial(alone, unordered, "on_before_backward", answers=False)
    yield "lightning: auto, rebuilt", partial(resumes, lightning_rebuilds_auto, AUTO)
    in_order = replace(AUTO, options={**AUTO.options, "shuffle": False})
    yield "fabric: early work, unshuffled", partial(early_work_is_kept, fabric_loop, in_order)
    yield "accelerate: early work, unshuffled", partial(early_work_is_kept, accelerate_loop, in_order)
    yield "accelerate: auto, unshuffled", partial(resumes, accelerate_loop, in_order)
    yield "auto on one rank alone", auto_on_one_rank_alone
    yield "auto without sharding", auto_without_sharding
    yield "transformers: auto, after a look on the first rank", transformers_first_rank_looks_ahead
    yield "fabric: more loaders", fabric_first_rank_has_more_loaders
    yield from uneven_runs.scenarios()
    yield from stream_runs.scenarios()
    yield from bucket_runs.scenarios()
    # Last, since the ranks' counts of Fabric's saves differ from here on, and each later save would wait.
    yield "fabric: alone", fabric_first_rank_saves_alone


SCENARIOS = dict(_scenarios())
FULL_SCENARIOS = dict(stream_runs.full_scenarios()) | dict(bucket_runs.full_scenarios())


def main(folder, names):
    bucket_runs.before_process_group()
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    gc.freeze()  # see conftest.py
    failures = {}
    for name in names:
        try:
            (SCENARIOS | FULL_SCENARIOS)[name](folder / name)
            failures[name] = ""
        except Exception:
            failures[name] = traceback.format_exc()
        (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(failures))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
