"""One rank of test_stream_ranks.py: `save` or `resume`, and a folder."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import stoker
from support.streams import ids, noisy

GLOBAL_BATCH, STEPS = 48, 100
calls = []


def process(records):
    calls.append(len(records))
    return ids(records)


def build(folder, name, world):
    options = {"weights": {"data": 1}} if name == "endless" else {}
    stream = stoker.Stream(
        stoker.Files(folder / "data"), process, transform=noisy, chunk_bytes=500, **options
    )
    return stoker.DataLoader(
        stream, GLOBAL_BATCH // world, collate_fn=list, uneven=None if options else "pad"
    )


def main(action, folder):
    dist.init_process_group("gloo")
    rank, world, report = dist.get_rank(), dist.get_world_size(), {}
    for name in ("finite", "endless"):
        loader, path = build(folder, name, world), folder / name
        calls.clear()
        if action == "save":
            batches, found = iter(loader), []
            for batch in islice(batches, STEPS):
                dist.barrier()
                found.append(batch)
            if rank == 0:
                path.with_suffix(".json").write_text(json.dumps(loader.state_dict()))
            dcp.save({"loader": loader}, checkpoint_id=path)
            report[name] = {"before": found, "after": list(islice(batches, 20))}
        else:
            if world == 3:
                loader.load_state_dict(json.loads(path.with_suffix(".json").read_text()))
            else:
                dcp.load({"loader": loader}, checkpoint_id=path)
            batches = iter(loader)
            found, redone = [next(batches)], len(calls)
            for batch in islice(batches, 19 if name == "endless" else None):
                dist.barrier()
                found.append([] if loader.is_padding else batch)
            report[name] = {"after": found, "redone": redone}
        loader.close()
    (folder / f"{action}{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
