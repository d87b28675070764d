"""Stoker and its peers as one shuffled pass over a corpus, and the settings that a peer may choose from."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import stoker
from bench.contenders import one_torch_thread
from bench.stream_workloads import BATCH_SIZES, FOLDER, LENGTH, PAD, Corpus, augment, pack_tokens, tokenize
from bench.workloads import CORES

# The peers' shuffle buffers, over all their workers. Stoker's holds no less.
BUFFERS = {"rows": 2000, "documents": 12_000, "photographs": 1000}
KEYS = ("input_ids", "position_ids", "labels")


def stoker_loader(corpus: Corpus, storage_options: dict | None = None, num_workers: int = CORES):
    where = f"s3://{corpus.folder.name}" if storage_options else corpus.folder
    files = stoker.Files(str(where), storage_options=storage_options)
    process = {"parquet": pack_tokens, "text": tokenize}.get(corpus.kind)
    stream = stoker.Stream(files, process, transform=None if process else augment)
    return stoker.DataLoader(stream, BATCH_SIZES[corpus.kind], num_workers=num_workers)


def stoker_pass(corpus: Corpus, **settings) -> Iterator:
    with stoker_loader(corpus, **settings) as loader:
        yield from loader


def torch_pass(dataset: IterableDataset, num_workers: int, batch_size: int | None = None) -> Iterator:
    with one_torch_thread():
        yield from DataLoader(dataset, batch_size, num_workers=num_workers)


def pack_table(table):
    """What `stoker.pack` gives, but from Arrow's buffers and with no Python for each document."""
    import pyarrow as pa

    documents = table["input_ids"].combine_chunks()
    tokens, bounds = documents.flatten().to_numpy(), documents.offsets.to_numpy()
    size = -(-len(tokens) // LENGTH) * LENGTH
    input_ids = np.empty(size, np.int64)
    input_ids[: len(tokens)], input_ids[len(tokens) :] = tokens, PAD
    bounds = np.union1d(bounds - bounds[0], np.arange(0, size + 1, LENGTH))
    positions = np.arange(size)
    positions -= bounds[:-1].repeat(np.diff(bounds))
    labels = input_ids.copy()
    labels[bounds[:-1]] = labels[len(tokens) :] = -100
    columns = [pa.FixedSizeListArray.from_arrays(values, LENGTH) for values in (input_ids, positions, labels)]
    return pa.table(columns, names=KEYS)


class ArrowBatches(IterableDataset):
    """A Hugging Face stream, read a batch at a time as Arrow: its fastest way to tensors."""

    def __init__(self, rows) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[dict]:
        worker = get_worker_info()
        rows = self.rows.shard(worker.num_workers, worker.id) if worker else self.rows
        for table in rows.iter(BATCH_SIZES["parquet"]):
            yield {key: as_tensor(table[key]) for key in KEYS}


def as_tensor(column) -> torch.Tensor:
    parts = [chunk.flatten().to_numpy() for chunk in column.chunks]
    return torch.from_numpy(np.concatenate(parts).reshape(-1, LENGTH))


def pack_columns(batch: dict) -> dict:
    rows = list(stoker.pack(batch["input_ids"], LENGTH, pad=PAD))
    return {key: [row[key] for row in rows] for key in KEYS}


def hugging_face_rows(corpus: Corpus, num_workers: int, shuffle: str, form: str, pack: Callable):
    """It shuffles the documents before packing, or the rows after it."""
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
    import datasets

    datasets.disable_progress_bars()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # or a pass ends with five idle seconds
    options = {"split": "train", "streaming": True, "cache_dir": str(FOLDER / "hugging-face")}
    rows = datasets.load_dataset("parquet", data_files=corpus.paths, **options).with_format(form)
    buffer = BUFFERS[shuffle] // max(1, num_workers)
    if shuffle == "documents":
        rows = rows.shuffle(seed=0, buffer_size=buffer)
    rows = rows.map(pack, batched=True, batch_size=400)
    return rows.shuffle(seed=0, buffer_size=buffer) if shuffle == "rows" else rows


def hugging_face_arrow_pass(corpus: Corpus, num_workers: int, shuffle: str) -> Iterator:
    rows = hugging_face_rows(corpus, num_workers, shuffle, "arrow", pack_table)
    return torch_pass(ArrowBatches(rows), num_workers)


def hugging_face_numpy_pass(corpus: Corpus, num_workers: int, shuffle: str) -> Iterator:
    """As most users write it: a batched `map`, and torch's loader to make the batches."""
    rows = hugging_face_rows(corpus, num_workers, shuffle, "numpy", pack_columns)
    return torch_pass(rows, num_workers, BATCH_SIZES["parquet"])


def zephon_pass(corpus: Corpus, shuffle: str, runner: str, fetchers: int = 1) -> Iterator:
    """Its own packer, which its checkpoints depend on. That loses the tokens of a last, partial row."""
    logging.getLogger("zephon").setLevel(logging.ERROR)
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    dataset = Dataset.from_path("corpus", str(corpus.folder))
    work = StaticMixtureWorkSource([dataset], {"corpus": 1.0}, seed=0, exhausted_policy="redistribute")
    pipeline = Pipeline(work).fetch(fetchers, max_batch=1024)  # each fetch decodes whole row groups
    if shuffle == "documents":
        pipeline = pipeline.shuffle(BUFFERS[shuffle])
    pipeline = pipeline.pack_flat(LENGTH, algorithm="wrap")
    if shuffle == "rows":
        pipeline = pipeline.shuffle(BUFFERS[shuffle])
    pipeline = pipeline.batch(BATCH_SIZES["parquet"], drop_last=False)
    with one_torch_thread():
        for batch in pipeline.options(runner=runner, auto_validation="off"):
            yield with_labels([record.payload for record in batch.records])


def with_labels(rows: list[dict]) -> dict:
    ids, positions = (np.array([row[key] for row in rows], np.int64) for key in ("input_ids", "positions"))
    labels = ids.copy()
    labels[positions == 0] = -100
    return dict(zip(KEYS, map(torch.from_numpy, (ids, positions, labels)), strict=True))


def webdataset_pass(corpus: Corpus, num_workers: int, collate: str) -> Iterator:
    """torch's collator writes straight to shared memory, and WebDataset's own does not."""
    import webdataset

    shards = webdataset.WebDataset(corpus.paths, shardshuffle=corpus.files, seed=0)
    samples = shards.shuffle(BUFFERS["photographs"] // max(1, num_workers)).map(augment)
    options = {"collation_fn": torch.utils.data.default_collate} if collate == "torch" else {}
    yield from torch_pass(samples.batched(BATCH_SIZES["tar"], **options), num_workers)


PASSES = {
    "Stoker": stoker_pass,
    "Hugging Face, Arrow format": hugging_face_arrow_pass,
    "Hugging Face, numpy format": hugging_face_numpy_pass,
    "Zephon": zephon_pass,
    "WebDataset": webdataset_pass,
}


def grid(**choices: tuple) -> list[dict]:
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


_HUGGING_FACE = grid(num_workers=(0, CORES), shuffle=("documents", "rows"))
# Zephon's "process" runner and its `mtp_mode` are left out: with so little work a document, they are slower.
CANDIDATES = {
    "Hugging Face, Arrow format": _HUGGING_FACE,
    "Hugging Face, numpy format": _HUGGING_FACE,
    "Zephon": [
        *grid(runner=("inline",), shuffle=("documents", "rows")),
        {"runner": "threads", "fetchers": CORES, "shuffle": "documents"},
    ],
    "WebDataset": grid(num_workers=(CORES, 2 * CORES), collate=("torch", "own")),
}
