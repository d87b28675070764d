"""A rank that uses each kind of Stoker's threads on one GPU, and prints the GPUs that have a context."""

import gc
import sys
import tempfile

import torch

import stoker


def on_bare_cuda(value):
    return torch.as_tensor(value).to("cuda")


class OnBareCuda:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return on_bare_cuda(index)


def main(index, selects, logs):
    device, values = torch.device("cuda", index), torch.arange(8.0)
    if selects == "set_device":
        torch.cuda.set_device(device)
    for batches in (
        stoker.DataLoader(values, 2, seed=0, device=device, device_transform=on_bare_cuda, monitor=logs),
        stoker.DataLoader(values, 2, num_workers=1, device=device),
        stoker.DataLoader(values, 2, num_workers=1, pin_memory=True),
        stoker.DataLoader(OnBareCuda(), 2, num_workers=2, executor="thread"),
        stoker.DataLoader(OnBareCuda(), 2, concurrency=2),
        stoker.Pipeline(values).to(device).map(on_bare_cuda, 2).prefetch(),
        stoker.Pipeline(values).map_batches(on_bare_cuda, 2, device),
    ):
        with batches:
            assert {batch.device for batch in batches} <= {device, torch.device("cpu")}
            batches.stats()
    del batches
    gc.collect()
    print(
        "contexts:",
        [gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]), sys.argv[2], folder)
