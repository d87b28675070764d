"""Pre-train a small language model on two ranks, kill the job, and go on with three.

    python examples/pretrain_lm.py [FILES ...]

Each FILES is one source of a mixture: a folder, a quoted glob or a URL of Parquet, JSON Lines or text files
with a "text" field. Without any, two sources are made up. It needs the `streams` extra.

`train` is the part to copy. Under torchrun it runs alone, and goes on from its checkpoint if there is one:

    torchrun --nproc-per-node 4 examples/pretrain_lm.py FILES --checkpoint model.pt
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import stoker

END = 256  # a document's tokens are its bytes, and then this one
LENGTH = 64
GLOBAL_BATCH = 12
PARTITIONS = 12  # on any number of ranks that divides this, each step gets the same rows
SAVE_EVERY = 10


def tokenize(records):
    """It gets some records in a worker, and keeps no state. Filter here, and call a real tokenizer."""
    texts = [record["text"] for record in records if record["text"]]
    return stoker.pack([list(text.encode()) for text in texts], LENGTH, separator=END)


def make_stream(options):
    sources = {f"source {number}": stoker.Files(paths) for number, paths in enumerate(options.files)}
    return stoker.Stream(
        sources,
        tokenize,
        weights=dict.fromkeys(sources, 1 / len(sources)),
        num_samples=options.steps * GLOBAL_BATCH,
        partitions=PARTITIONS,
    )


class LanguageModel(nn.Module):
    def __init__(self, width=64, heads=2, depth=2):
        super().__init__()
        self.heads = heads
        self.tokens, self.positions = nn.Embedding(END + 1, width), nn.Embedding(LENGTH, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, END + 1))

    def forward(self, input_ids, position_ids, labels):
        """The loss. A token attends only to the earlier tokens of its own document."""
        documents = (position_ids == 0).cumsum(1)
        visible = (documents[:, :, None] == documents[:, None, :]).tril()
        mask = ~visible.repeat_interleave(self.heads, 0)
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return nn.functional.cross_entropy(self.head(hidden[:, :-1]).flatten(0, 1), labels[:, 1:].flatten())


def train(options):
    """One rank."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if GLOBAL_BATCH % ranks:
        raise SystemExit(f"The number of ranks must divide the global batch of {GLOBAL_BATCH}.")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", options.init_method, rank=rank, world_size=ranks)

    torch.manual_seed(0)
    model = LanguageModel().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = stoker.DataLoader(make_stream(options), GLOBAL_BATCH // ranks, num_workers=1, device=device)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    history = []  # for each step, the checksums of all ranks' rows
    if options.checkpoint.exists():
        checkpoint = torch.load(options.checkpoint, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])  # every rank loads the first rank's loader state
        history = checkpoint["history"]
    if rank == 0:
        print(f"{ranks} ranks on {device.type}, from step {len(history)}", flush=True)

    parallel = nn.parallel.DistributedDataParallel(model)
    for step, batch in enumerate(loader, len(history) + 1):
        loss = parallel(**batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(checksums_of_all_ranks(batch))
        if rank == 0 and (step % SAVE_EVERY == 0 or step == options.steps):
            partial = options.checkpoint.with_suffix(".partial")
            torch.save(
                {name: part.state_dict() for name, part in parts.items()} | {"history": history}, partial
            )
            partial.replace(options.checkpoint)  # a kill never leaves half a checkpoint
        if rank == 0 and step % 5 == 0:
            print(f"step {step}: loss {loss.item():.2f}", flush=True)
    loader.close()
    dist.destroy_process_group()


# The rest is the demonstration.


def checksums(batch):
    return sorted(zlib.crc32(row.tobytes()) for row in batch["input_ids"].cpu().numpy())


def checksums_of_all_ranks(batch):
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, checksums(batch))
    return sorted(checksum for part in by_rank for checksum in part)


def make_up_files(folder):
    draw = random.Random(0)
    animals = ["cat", "dog", "fox", "owl", "hen", "bee", "ram", "eel"]

    def story():
        return " ".join(
            "The {} sees the {}.".format(*draw.sample(animals, 2)) for _ in range(draw.randint(1, 6))
        )

    def sums():
        pairs = [(draw.randrange(100), draw.randrange(100)) for _ in range(draw.randint(1, 9))]
        return ", ".join(f"{a} + {b} = {a + b}" for a, b in pairs)

    for write in (story, sums):
        (folder / write.__name__).mkdir()
        for shard in range(4):
            lines = [json.dumps({"text": write()}) + "\n" for _ in range(2000)]
            (folder / write.__name__ / f"{shard}.jsonl").write_text("".join(lines))
    return [str(folder / write.__name__) for write in (story, sums)]


def run_job(options, folder, ranks, kill_at=None):
    """Start the ranks as torchrun would, but with no socket on any interface other than loopback."""
    command = [sys.executable, __file__, *options.files, "--steps", str(options.steps)]
    command += ["--checkpoint", options.checkpoint, "--init-method", f"file://{folder}/store-{ranks}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    processes = []
    try:
        for rank in range(ranks):
            environment = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            output = None if rank else subprocess.PIPE
            processes.append(subprocess.Popen(command, env=environment, stdout=output, text=True))
        for line in processes[0].stdout:
            print(line, end="", flush=True)
            if line.startswith(f"step {kill_at}:"):
                break
        else:
            if any(process.wait() for process in processes):
                raise SystemExit("A rank failed.")
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.communicate()


def demonstrate(options, folder):
    options.files = options.files or make_up_files(folder)
    options.checkpoint = folder / "checkpoint.pt"
    try:
        unbroken = [checksums(batch) for batch in stoker.DataLoader(make_stream(options), GLOBAL_BATCH)]
    except (OSError, ValueError, stoker.StokerError) as error:
        raise SystemExit(f"error: {error}") from None

    # Between two checkpoints, so that the second job has steps to do again.
    run_job(options, folder, ranks=2, kill_at=options.steps // 2 // SAVE_EVERY * SAVE_EVERY + 5)
    print("killed with SIGKILL", flush=True)
    run_job(options, folder, ranks=3)

    history = torch.load(options.checkpoint, map_location="cpu", weights_only=True)["history"]
    if history != unbroken:
        raise SystemExit("The model was trained on other rows than an unbroken run gives.")
    print(
        f"No row was lost or repeated: each of the {len(history)} steps had the same {GLOBAL_BATCH} rows as "
        "in an unbroken run on one rank."
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", metavar="FILES")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, help="under torchrun: where to save, and to resume from")
    parser.add_argument("--init-method", default="env://", help="under torchrun: how the ranks meet")
    options = parser.parse_args(arguments)
    if options.steps < 2 * SAVE_EVERY:
        parser.error(f"--steps must be at least {2 * SAVE_EVERY}")
    if "LOCAL_RANK" in os.environ:
        if not (options.files and options.checkpoint):
            parser.error("under torchrun, give FILES and --checkpoint")
        train(options)
    elif options.checkpoint:
        parser.error("--checkpoint is for a run under torchrun")
    else:
        with tempfile.TemporaryDirectory() as folder:
            demonstrate(options, Path(folder))


if __name__ == "__main__":
    main()
