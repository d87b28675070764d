"""A training script with a cache at module level, which spawned workers import again.

Arguments: the loader's library, the start method, and the file of a process group or "-".
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from cached_things import LOADERS, Pictures

import stoker

cache = stoker.Cache(os.environ.get("CACHE_FOLDER"), version=1)
SIZES = {"small", "large", "medium"}


@cache.function
def read(index):
    return torch.full((2000,), index * len(SIZES))


class Decoded(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return read(index), self.label(index)

    @cache.function
    def label(self, index):
        return -index


def main(library, method, group):
    rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    whole = cache.dataset(Pictures(24))
    if group != "-":
        dist.init_process_group("gloo", f"file://{group}", rank=rank, world_size=world)
    for dataset in (Decoded(), whole):
        sampler = torch.utils.data.DistributedSampler(dataset, world, rank)
        loader = LOADERS[library](dataset, 4, sampler=sampler, num_workers=1, multiprocessing_context=method)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            values = [batch["label"] if dataset is whole else batch[0][:, 0] // 3 for batch in loader]
            assert torch.cat(values).tolist() == list(sampler)
            if group != "-":
                dist.barrier()
    print(json.dumps(vars(cache.stats())))
    if group != "-":
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.set_forkserver_preload(["torch"])
    main(*sys.argv[1:])
