"""Corpora for `stoker.Stream`, and running all the ranks of one in this process."""

import gzip
import io
import json
import random
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import stoker

FORMATS = ("jsonl", "jsonl.gz", "parquet", "tar", "dataset")


def corpus(folder, kind, sizes, first=0):
    """A source with files of so many records. Each record has a number, counted from `first`."""
    folder.mkdir(parents=True, exist_ok=True)
    everything = []
    for file, size in enumerate(sizes):
        records = [
            {"id": number, "file": file, "text": "x" * (number % 23)} for number in range(first, first + size)
        ]
        first, path = first + size, folder / f"part-{file:05d}.{kind}"
        everything += records
        if kind == "parquet":
            schema = pa.schema({"id": pa.int64(), "file": pa.int64(), "text": pa.string()})
            pq.write_table(pa.Table.from_pylist(records, schema), path, row_group_size=max(1, size // 3))
        elif kind == "tar":
            with tarfile.open(path, "w") as archive:
                for record in records:
                    data, member = json.dumps(record).encode(), tarfile.TarInfo(f"{record['id']}.json")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        elif kind != "dataset":
            lines = "".join(json.dumps(record) + "\n" for record in records).encode()
            path.write_bytes(gzip.compress(lines, mtime=0) if kind.endswith("gz") else lines)
    return everything if kind == "dataset" else stoker.Files(folder)


def record_of(record):
    return json.loads(record["json"]) if "__key__" in record else record


def ids(records):
    return [record_of(record)["id"] for record in records]


def uneven_ids(records):
    """Drops some records and doubles others, so that no chunk's length can be known without it."""
    return [2 * number + half for number in ids(records) for half in range(number % 3)]


def noisy(number):
    draws = random.random(), np.random.random(), torch.rand(()).item(), stoker.context().rng.random()
    return number + sum(draws) / 4


def loader(stream, batch_size=4, **options):
    several = {"uneven": "keep"} if stream.shard()[1] > 1 and not stream.schedule else {}
    return stoker.DataLoader(stream, batch_size, **{"collate_fn": list, **several, **options})


def ranks(make, world, batch_size=4, state=None, **options):
    """A loader for each rank. `make` takes the Stream's `num_replicas` and `rank`."""
    loaders = [loader(make(num_replicas=world, rank=rank), batch_size, **options) for rank in range(world)]
    for each in loaders if state else ():
        each.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def steps(loaders, count=None):
    """Sorted global batches, until `count` or until every rank has ended."""
    iterators, found = list(map(iter, loaders)), []
    while len(found) != count:
        if not (step := sorted(sample for each in iterators for sample in next(each, []))):
            break
        found.append(step)
    return found


def flat(batches):
    return [sample for batch in batches for sample in batch]
