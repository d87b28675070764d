"""A `BucketSampler` and a `MixtureSampler` under each framework: checks for any number of ranks."""

import json
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from unittest import mock

import lightning
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from accelerate_runs import make_accelerator
from framework_data import BATCH, Case, Net, Samples, check_resumes, no_stoker_warnings
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning_runs import Marking, Module, fit, make_fabric, make_trainer, shard
from stream_runs import EPOCHS, TRAINS, from_all_ranks, gathered_indices
from transformers_runs import StokerTrainer, arguments, trainer_run

import stoker
from stoker.integrations.accelerate import prepare
from stoker.integrations.lightning import StokerCallback

LENGTHS = [1 + index * 5 % 6 for index in range(23)]
EVERY_SAMPLE = list(range(len(LENGTHS)))
SMALLER, BUDGET, LARGER = 12, 18, 48
ONE_STEP = 6 * len(LENGTHS)  # so a resumed epoch counts as not begun
SOURCES = (range(7), range(7, 16))

_made_early = {}


@dataclass(frozen=True)
class BucketCase(Case):
    randomness: str = "global"
    size: int = len(LENGTHS)
    budget: int = BUDGET

    def stoker_options(self):
        return {"batch_sampler": stoker.BucketSampler(LENGTHS, self.budget), **super().stoker_options()}

    def loader(self, **_):
        return stoker.DataLoader(self.dataset(), num_workers=self.workers, **self.stoker_options())


def indices_of(batches):
    return [batch["index"].tolist() for batch in batches]


def batches_of(run):
    return [indices for indices, _ in run.net.seen]


def plain_epochs(budget=BUDGET, **options):
    """This rank's batches, without a framework or a loader."""
    sampler = stoker.BucketSampler(LENGTHS, budget, **options)
    return [list(sampler) for _ in range(EPOCHS)]


def joined(lists):
    return [each for inner in lists for each in inner]


def global_steps(batches):
    """The samples of all ranks in each step, of which they must have equally many."""
    return [joined(step) for step in zip(*from_all_ranks(batches), strict=True)]


def note(run, folder):
    """For `saved_run`, which may come on another number of ranks."""
    steps = global_steps(batches_of(run))
    checkpoints = {str(path): done for path, done in run.checkpoints.items()}
    (folder / f"run{shard()[0]}.json").write_text(json.dumps([steps, checkpoints]))
    from_all_ranks(None)  # the first rank has written its file
    return steps


def saved_run(folder):
    return json.loads((folder / "run0.json").read_text())


def save_run(framework, case, folder):
    with no_stoker_warnings():
        note(TRAINS[framework](case, folder / "unbroken", None), folder)


def check_training(framework, case, folder, stride=None):
    """It has the batches of a plain loop, and each resume is exact."""
    run = check_resumes(TRAINS[framework], case, folder, stride)
    steps = note(run, folder)
    assert batches_of(run) == joined(plain_epochs(case.budget))
    size = len(steps) // EPOCHS
    epochs = [joined(steps[begin : begin + size]) for begin in range(0, len(steps), size)]
    assert [sorted(epoch) for epoch in epochs] == [EVERY_SAMPLE] * EPOCHS
    assert len(set(map(tuple, epochs))) == EPOCHS
    if case.randomness == "seed":
        loader = replace(case, workers=0).loader()
        assert [x for _, x in run.net.seen] == [each["x"].tolist() for _ in epochs for each in loader]


def check_rest(framework, case, saved, folder, steps=None):
    """From the checkpoints after that many steps of a run with another budget or number of ranks."""
    before, checkpoints = saved_run(saved)
    size, whole, runs = len(before) // EPOCHS, plain_epochs(case.budget), {}
    for path, done in checkpoints.items():
        if steps is None or done in steps:
            with no_stoker_warnings():
                batches = batches_of(TRAINS[framework](case, folder / "rest", path))
            runs[path] = done, batches, global_steps(batches)
    assert runs
    for path, (done, batches, after) in runs.items():
        begun = -(-done // size)
        later = joined(whole[begun:])
        rest = len(batches) - len(later)
        assert batches[rest:] == later, path
        assert sorted(joined(after[:rest])) == sorted(joined(before[done : begun * size])), path
        assert all(len(batch) * max(LENGTHS[i] for i in batch) <= case.budget for batch in batches), path


def check_other_budgets(framework, case, folder, steps=None):
    save_run(framework, case, folder)
    for budget in (SMALLER, LARGER, ONE_STEP):
        check_rest(framework, replace(case, budget=budget), folder, folder, steps)


def save_on_one_rank(folder):
    for framework in TRAINS:
        save_run(framework, BucketCase(), folder / f"one, {framework}: buckets")
        save_run(framework, lone_last_sample(), folder / f"one, {framework}: lone")


def lone_last_sample():
    """On one rank, its epochs end with a batch that two cannot share."""
    budgets = range(SMALLER, ONE_STEP)
    last = {each: plain_epochs(each, num_replicas=1, rank=0)[0][-1] for each in budgets}
    return BucketCase(budget=next(each for each in budgets if len(last[each]) == 1))


def too_few_samples_are_left(framework, folder):
    """All ranks refuse, and where that is overruled they go on with the next epoch."""
    steps, checkpoints = saved_run(folder.parent / f"one, {framework}: lone")
    path = next(path for path, done in checkpoints.items() if done == len(steps) // EPOCHS - 1)
    with pytest.raises(stoker.StateMismatch, match="too near its epoch's end"):
        TRAINS[framework](BucketCase(), folder, path)
    with pytest.warns(UserWarning, match="will not be exact"):
        batches = _lenient_resume(framework, path)
    assert batches == joined(plain_epochs()[1:])


def _lenient_resume(framework, path):
    loader = BucketCase().loader()
    if framework == "lightning":
        make_trainer(StokerCallback(strict=False)).fit(module := Module(), loader, ckpt_path=path)
        return batches_of(module)
    if framework == "fabric":
        loader = (fabric := make_fabric()).setup_dataloaders(loader)
        fabric.load(path, {"loader": loader}, strict=False)
    else:
        loader = prepare(accelerator := make_accelerator(), loader, strict=False)
        accelerator.load_state(path)
    return joined(indices_of(loader) for _ in range(loader.epoch, EPOCHS))


def goes_on_from_one_rank(framework, folder):
    check_rest(framework, BucketCase(), folder.parent / f"one, {framework}: buckets", folder, steps=[1, 2])


def before_process_group():
    """As in a script that makes its loader first, and leaves the group to the framework."""
    for framework in TRAINS:
        _made_early[framework] = BucketCase().loader()


def sampler_may_precede_the_group(framework, folder):
    loader = _made_early[framework]
    if framework == "transformers":
        run = trainer_run(BucketCase(options={"batch_sampler": loader.batch_sampler}), folder, None)
    else:
        run = TRAINS[framework](BucketCase(), folder, None, lambda: loader)
    assert batches_of(run) == joined(plain_epochs())


def evaluation_loader(**options):
    sampler = stoker.BucketSampler(LENGTHS, BUDGET, shuffle=False)
    return stoker.DataLoader(Samples(len(LENGTHS)), batch_sampler=sampler, **options)


def accelerate_gathers_each_sample_once(folder):
    assert gathered_indices(make_accelerator(), evaluation_loader()) == EVERY_SAMPLE


def lightning_validates_each_sample_once(folder):
    class Validating(Module):
        def validation_step(self, batch, batch_idx):
            self.validated.append(batch["index"].tolist())

    trainer = make_trainer(max_epochs=2, num_sanity_val_steps=1)
    with no_stoker_warnings():
        trainer.fit(module := Validating(), BucketCase().loader(), evaluation_loader())
        trainer.validate(module, evaluation_loader(), verbose=False)
    once = plain_epochs(shuffle=False)[0]
    assert sorted(joined(global_steps(once))) == EVERY_SAMPLE
    assert module.validated == once[:1] + once * 3


def lightning_predicts_each_sample_once(folder, **options):
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.written = indices_of(predictions), batch_indices[0]

    with no_stoker_warnings():
        make_trainer(writer := Writer("epoch")).predict(Marking(), evaluation_loader(**options))
    assert writer.written == (plain_epochs(shuffle=False)[0],) * 2


def lightning_reloads(folder, *, keeps_sampler=True, stride=7):
    def train(case, folder, checkpoint):
        kept = {"batch_sampler": stoker.BucketSampler(LENGTHS, BUDGET)} if keeps_sampler else {}

        class Data(lightning.LightningDataModule):
            def train_dataloader(self):
                return replace(case, options=kept).loader()

        return fit(case, folder, checkpoint, Data)

    run = check_resumes(train, BucketCase(settings={"reload_dataloaders_every_n_epochs": 1}), folder, stride)
    assert batches_of(run) == joined(plain_epochs())


class OwnLoaders(StokerTrainer):
    def get_train_dataloader(self):
        loader = stoker.DataLoader(self.train_dataset, **self.stoker_options)
        return prepare(self.accelerator, loader)

    def get_eval_dataloader(self, eval_dataset=None):
        return prepare(self.accelerator, evaluation_loader())


def transformers_takes_a_prepared_loader(folder):
    train = partial(trainer_run, kind=OwnLoaders)
    with mock.patch.dict(TRAINS, transformers=train):
        check_training("transformers", BucketCase(), folder, stride=7)
        check_rest("transformers", BucketCase(budget=SMALLER), folder, folder, steps=[2])


def transformers_evaluates_each_sample_once(folder):
    class Averaging(Net):
        def forward(self, x, index):
            return {"loss": index.float().mean(), "logits": index}

    def metrics(prediction):
        seen.extend(prediction.label_ids.tolist())
        return {}

    seen, settings = [], arguments(folder, label_names=["index"], per_device_eval_batch_size=4)
    trainer = OwnLoaders(Averaging(), settings, eval_dataset=Samples(1), compute_metrics=metrics)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(sum(EVERY_SAMPLE) / len(EVERY_SAMPLE))
    assert sorted(seen) == EVERY_SAMPLE


def torchs_loader():
    sampler = stoker.BucketSampler(LENGTHS, BUDGET)
    return torch.utils.data.DataLoader(Samples(len(LENGTHS)), batch_sampler=sampler)


def accelerate_shards_torchs_loader_once(folder):
    settings = [{"even_batches": False}, {}]
    try:
        BatchSamplerShard([[0]])
    except ValueError:  # an older Accelerate evens out only batches of a fixed size
        settings.pop()
    for each in settings:
        loader = make_accelerator(**each).prepare(torchs_loader())
        assert [indices_of(loader) for _ in range(EPOCHS)] == plain_epochs()
        assert len(loader) == len(plain_epochs()[0])


def lightning_sets_the_epoch_of_torchs_loader(folder):
    trainer = make_trainer(use_distributed_sampler=False, limit_train_batches=2, max_epochs=2)
    trainer.fit_loop.epoch_progress.current.processed = 1  # or counting the passes would give the same
    trainer.fit_loop.epoch_progress.current.completed = 1
    trainer.fit(module := Marking(), torchs_loader())
    assert batches_of(module) == plain_epochs()[1][:2]


def wrong_sharding_is_refused(folder):
    for setting in ("dispatch_batches", "split_batches"):
        with pytest.raises(ValueError, match=f"leave out {setting}"):
            prepare(make_accelerator(**{setting: True}), BucketCase().loader())
        with pytest.raises(ValueError, match=f"leave out {setting}"):
            trainer_run(BucketCase(settings={"accelerator_config": {setting: True}}), folder, None)


def ranks_are_the_frameworks(folder):
    """As under tensor parallelism, where the ranks of one replica need the same batches."""
    one_replica = {"num_replicas": 1, "rank": 0}
    fabric, trainer, accelerator = make_fabric(), make_trainer(max_epochs=1), make_accelerator()
    whole = plain_epochs(**one_replica)[0]
    with mock.patch.object(type(fabric.strategy), "distributed_sampler_kwargs", one_replica):
        assert indices_of(fabric.setup_dataloaders(BucketCase().loader())) == whole
    with mock.patch.object(type(trainer.strategy), "distributed_sampler_kwargs", one_replica):
        trainer.fit(module := Module(), BucketCase().loader())
    assert batches_of(module) == whole
    with mock.patch.object(type(accelerator), "process_index", 1 - shard()[0]):
        loader = prepare(accelerator, BucketCase().loader())
    assert indices_of(loader) == plain_epochs(num_replicas=2, rank=1 - shard()[0])[0]


@dataclass(frozen=True)
class MixtureCase(Case):
    size: int = sum(map(len, SOURCES))
    weights: tuple = (3, 1)

    def sampler(self):
        return stoker.MixtureSampler(SOURCES, self.weights, num_samples=8 * shard()[1])

    def loader(self, **_):
        return stoker.DataLoader(self.dataset(), BATCH, sampler=self.sampler(), **self.stoker_options())


def mixture_run(framework, case, folder, checkpoint):
    class Mixing(StokerTrainer):
        def _get_train_sampler(self, *_):
            return case.sampler()

    kind = {"kind": Mixing} if framework == "transformers" else {}
    with no_stoker_warnings():
        return TRAINS[framework](case, folder, checkpoint, **kind)


def check_sources_go_on(steps):
    """After each step, every source has given the start of its own order."""
    endless = stoker.MixtureSampler(SOURCES, (1, 1), num_samples=400, num_replicas=1, rank=0)
    for source in SOURCES:
        order, given = [index for index in endless if index in source], []
        for step in steps:
            given += [index for index in step if index in source]
            assert sorted(given) == sorted(islice(order, len(given))), steps


def check_other_weights(framework, folder, steps=None):
    first = mixture_run(framework, MixtureCase(), folder / "unbroken", None)
    before = global_steps(batches_of(first))
    paths = [path for path, done in first.checkpoints.items() if steps is None or done in steps]
    runs = [mixture_run(framework, MixtureCase(weights=(1, 3)), folder / "rest", path) for path in paths]
    rests = [global_steps(batches_of(run)) for run in runs]
    assert rests
    for path, after in zip(paths, rests, strict=True):
        done = first.checkpoints[path]
        assert done + len(after) == len(before), path
        check_sources_go_on(before[:done] + after)
        samples = joined(after)
        assert sum(index in SOURCES[0] for index in samples) == pytest.approx(len(samples) / 4, abs=1), path


def lightning_reloads_a_mixture(folder, weights=((3, 1), (1, 3), (1, 1)), every=1, stride=4):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return MixtureCase(weights=weights[self.trainer.current_epoch]).loader()

    case = MixtureCase(settings={"reload_dataloaders_every_n_epochs": every})
    run = check_resumes(lambda *args: fit(*args, Data), case, folder, stride)
    check_sources_go_on(global_steps(batches_of(run)))


ON_ANY_RANKS = (
    accelerate_gathers_each_sample_once,
    lightning_validates_each_sample_once,
    lightning_predicts_each_sample_once,
    transformers_evaluates_each_sample_once,
    accelerate_shards_torchs_loader_once,
    lightning_sets_the_epoch_of_torchs_loader,
)


def scenarios():
    for name in TRAINS:
        yield f"buckets, {name}: no seed", partial(check_training, name, BucketCase(), stride=8)
        yield f"buckets, {name}: made early", partial(sampler_may_precede_the_group, name)
    for check in (*ON_ANY_RANKS, wrong_sharding_is_refused, ranks_are_the_frameworks):
        yield f"buckets: {check.__name__.replace('_', ' ')}", check


def full_scenarios():
    seeded, auto = BucketCase(randomness="seed", accumulation=2), BucketCase(workers="auto")
    for name in TRAINS:
        yield f"buckets, {name}: seed, accumulated", partial(check_training, name, seeded, stride=2)
        yield f"buckets, {name}: auto", partial(check_training, name, auto, stride=8)
        yield f"buckets, {name}: other budgets", partial(check_other_budgets, name, seeded, steps=[2, 3])
        yield f"buckets, {name}: from one rank", partial(goes_on_from_one_rank, name)
        yield f"mixture, {name}: other weights", partial(check_other_weights, name, steps=[1, 4])
    for name in ("lightning", "fabric", "accelerate"):
        yield f"buckets, {name}: too few are left", partial(too_few_samples_are_left, name)
    for check in (lightning_reloads, transformers_takes_a_prepared_loader, lightning_reloads_a_mixture):
        yield f"buckets: {check.__name__.replace('_', ' ')}", check
