"""What `test_frameworks_on_two_ranks` runs under torchrun: `two_ranks.py FOLDER SCENARIO...`."""

import gc
import json
import sys
import traceback
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate_runs import accelerate_loop, make_accelerator
from framework_data import Case, Samples, check_options_are_kept, check_resumes, mark, seed_everything
from lightning_runs import fabric_loop, fit
from transformers_runs import trainer_run

import stoker
from stoker.integrations.accelerate import prepare

REPLAYED = {"snapshot_every_n_steps": None}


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


def padded_last_batch_is_reported(folder):
    case = Case("stream", size=9)
    checkpoint = next(iter(accelerate_loop(case, folder, None).checkpoints))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accelerate_loop(case, folder, checkpoint)
    assert any("dispatch_batches=False" in str(each.message) for each in caught)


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
        if train is not trainer_run:
            yield (
                f"{name}: Stoker's sampler",
                partial(resumes, partial(with_own_sampler, train), Case(size=8)),
            )
    for check in (
        batches_are_torchs,
        metrics_see_each_sample_once,
        padded_last_batch_is_reported,
        unshareable_loaders_are_refused,
    ):
        yield f"accelerate: {check.__name__.replace('_', ' ')}", check


SCENARIOS = dict(_scenarios())


def main(folder, names):
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    gc.freeze()  # see conftest.py
    failures = {}
    for name in names:
        try:
            SCENARIOS[name](folder / name)
            failures[name] = ""
        except Exception:
            failures[name] = traceback.format_exc()
        (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(failures))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
