"""Run by torchrun: `save FOLDER`, then `resume FOLDER` on this or another world size."""

import itertools
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import stoker
from support.resuming import Counting, CursorStream, Noisy, plain, steps

SIZE, SAVED_AFTER = 48, 3


def dealt(**options):
    return stoker.DataLoader(Noisy(SIZE), 2, sampler=stoker.DistributedSampler(range(SIZE)), **options)


PORTABLE = {
    "seeded": lambda: dealt(seed=0, num_workers=dist.get_rank() % 2),
    "mixture": lambda: stoker.DataLoader(
        Noisy(SIZE), 2, sampler=stoker.MixtureSampler([40, 8], [1, 1]), seed=0
    ),
    "auto": lambda: dealt(num_workers="auto", prefetch_next_epoch=True),
    "buckets": lambda: stoker.DataLoader(
        Noisy(SIZE),
        batch_sampler=stoker.BucketSampler(range(SIZE), 200 // dist.get_world_size()),
        num_workers="auto",
    ),
    "peers": lambda: stoker.DataLoader(Noisy(SIZE), 2, shuffle=True, seed=0),
}
PER_RANK = {
    "unseeded": lambda: dealt(num_workers=2),
    "skipping": lambda: dealt(seed=0, on_error="skip"),
    "torch's": lambda: stoker.DataLoader(
        Counting(SIZE), 2, sampler=torch.utils.data.DistributedSampler(range(SIZE)), seed=0
    ),
    "own shuffle": lambda: stoker.DataLoader(Noisy(SIZE), 2, shuffle=True, num_workers="auto"),
    "own draws": lambda: stoker.DataLoader(
        Noisy(SIZE), 2, sampler=torch.utils.data.WeightedRandomSampler([1] * SIZE, SIZE), num_workers="auto"
    ),
    "stream": lambda: stoker.DataLoader(CursorStream(10 + dist.get_rank()), 2, num_workers=1),
}


def save(folder):
    for rank in range(dist.get_world_size()):  # none of these may wait for another rank
        if dist.get_rank() == rank:
            PER_RANK["own shuffle"]()
            stoker.DataLoader(
                Noisy(SIZE), sampler=stoker.DistributedSampler(range(SIZE), 1, 0), num_workers="auto"
            )
    with mock.patch.object(dist, "is_initialized", lambda: False):
        of_one_rank = PER_RANK["own shuffle"]().state_dict()
    dist.broadcast_object_list(states := [of_one_rank])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (grown := PER_RANK["own shuffle"]()).load_state_dict(states[0], strict=False)
    loaders = {name: build() for name, build in (PORTABLE | PER_RANK).items()}
    fresh_keys = {name: list(loader.state_dict()) for name, loader in loaders.items()}
    iterators, report = {}, {"seed from one rank": grown.seed}
    for name, loader in loaders.items():
        loader.set_epoch(1)
        iterators[name] = iter(loader)
        report[name] = {"before": list(map(plain, itertools.islice(iterators[name], SAVED_AFTER)))}
        report[name]["keys"] = list(loader.state_dict())
        assert report[name]["keys"] == fresh_keys[name]
    dcp.save(loaders, checkpoint_id=folder / "checkpoint")
    for name, iterator in iterators.items():
        report[name]["after"] = list(map(plain, iterator))
    for name, rest in resume(folder, PORTABLE | PER_RANK).items():
        report[name]["resumed"] = rest
    states = [None] * dist.get_world_size()
    with PER_RANK["stream"]() as loader:
        next(iter(loader))
        dist.all_gather_object(states, loader.state_dict())
        try:
            loader.load_state_dict(states[dist.get_rank() - 1])
        except stoker.StateMismatch as error:
            report["stream"]["refusal"] = str(error)
    return report


def resume(folder, builders=PORTABLE):
    loaders = {name: build() for name, build in builders.items()}
    dcp.load(loaders, checkpoint_id=folder / "checkpoint")
    return {name: list(steps(loader)) for name, loader in loaders.items()}


if __name__ == "__main__":
    action, folder = sys.argv[1], Path(sys.argv[2])
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank() + 100 * (action == "resume"))
    report = {"save": save, "resume": resume}[action](folder)
    (folder / f"{action}{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()
