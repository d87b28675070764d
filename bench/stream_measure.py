"""The measurements of the `streams` suite. Each function here runs in a fresh process."""

from __future__ import annotations

import contextlib
import itertools
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from bench.measure import consume, tree_megabytes
from bench.stream_contenders import KEYS, PASSES, stoker_loader
from bench.stream_workloads import BATCH_SIZES, FOLDER, LENGTH, PAD, Corpus, encode, tokenizer
from tests.support import s3_server

MOST_LOST = 0.002  # Zephon drops a partial row wherever it flushes its packer
MOST_PADDING = 0.1


def check_contents(batches: Iterable, corpus: Corpus) -> None:
    """Every loader must give the same tensors, and all of the corpus."""
    found = {"count": 0, "sum": 0}
    for batch in batches:
        if corpus.kind == "tar":
            pixels, values = map(torch.as_tensor, batch)
            right = pixels.shape[1:] == (3, 224, 224) and pixels.dtype == torch.float32
        else:
            values, positions, labels = columns = [batch[key] for key in KEYS]
            right = all(column.shape[1:] == (LENGTH,) and column.dtype == torch.int64 for column in columns)
            right &= torch.equal(labels, values.masked_fill((positions == 0) | (values == PAD), -100))
        if not right:
            raise RuntimeError(f"a batch is not as the others' are: {batch!r:.400}")
        found["count"] += int(values.count_nonzero())
        found["sum"] += int(values.sum())
    expected = corpus.totals()
    if not all((1 - MOST_LOST) * expected[name] <= found[name] <= expected[name] for name in found):
        raise RuntimeError(f"a pass gave {found} of {expected}")


def check_amount(samples: int, corpus: Corpus) -> None:
    count = corpus.totals()["count"]
    if corpus.kind == "tar":
        right = samples == count
    else:
        right = 1 - MOST_LOST <= samples * LENGTH / count <= 1 + MOST_PADDING
    if not right:
        raise RuntimeError(f"a pass gave {samples:,} samples for {count:,} tokens or photographs")


@contextlib.contextmanager
def served(latency: float) -> Iterator[dict]:
    """The `storage_options` of an S3 server on loopback. It is a process, so that it shares no GIL."""
    os.environ.update(s3_server.ENVIRONMENT)
    command = [sys.executable, s3_server.__file__, FOLDER, "--latency", str(latency)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (endpoint := server.stdout.readline().strip()):
                raise RuntimeError("the S3 server did not start")
            yield s3_server.storage_options(endpoint)
        finally:
            server.terminate()


def pass_rates(library: str, candidates: list[dict], corpus: Corpus, small: Corpus) -> list[float]:
    """Tokens or photographs a second for each of the settings, from construction to the end of a pass.

    A whole pass credits no buffer that was filled before the clock started. A pass over `small` comes
    first, to import what the loader needs and to check its batches.
    """
    torch.set_num_threads(1)
    if corpus.kind == "text":
        tokenizer()
    check_contents(PASSES[library](small, **candidates[0]), small)
    rates = []
    for settings in candidates:
        start = time.perf_counter()
        samples = sum(map(consume, PASSES[library](corpus, **settings)))
        rates.append(corpus.totals()["count"] / (time.perf_counter() - start))
        check_amount(samples, corpus)
    return rates


def s3_rates(latency: float, corpus: Corpus, small: Corpus) -> list[float]:
    with served(latency) as storage_options:
        return pass_rates("Stoker", [{"storage_options": storage_options}], corpus, small)


def tokenizer_rates(candidates: list[dict], corpus: Corpus) -> list[float]:
    """Tokens a second from texts that are already in memory to lists of ids, which go nowhere."""
    lines = (line for path in corpus.paths for line in Path(path).read_text().splitlines())
    texts = [json.loads(line)["text"] for line in lines]
    tokenizer()
    return [_tokenizer_rate(texts, corpus, **settings) for settings in candidates]


def _tokenizer_rate(texts: list[str], corpus: Corpus, processes: int, texts_a_call: int) -> float:
    """One process uses the tokenizer's own threads. Several use one thread each."""
    context = multiprocessing.get_context("fork")
    taken, tokens = context.Value("q"), context.Value("q")

    def work() -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = str(processes == 1).lower()
        while True:
            with taken.get_lock():
                first = taken.value
                taken.value += texts_a_call
            if first >= len(texts):
                return
            count = sum(map(len, encode(texts[first : first + texts_a_call])))
            with tokens.get_lock():
                tokens.value += count

    start = time.perf_counter()
    workers = [context.Process(target=work) for _ in range(processes)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    elapsed, count = time.perf_counter() - start, corpus.totals()["count"]
    if tokens.value + len(texts) != count:  # the corpus's count has a separator for each text
        raise RuntimeError(f"the tokenizer gave {tokens.value:,} tokens of {count - len(texts):,}")
    return count / elapsed


def checkpoints(corpus: Corpus, shares: tuple[float, ...]) -> list[tuple[dict, torch.Tensor]]:
    """The state at each share of one pass, and the tokens of the batch that follows it."""
    batch_count = corpus.totals()["count"] // (LENGTH * BATCH_SIZES[corpus.kind])
    saved = []
    with stoker_loader(corpus) as loader:
        batches = iter(loader)
        for share in shares:
            deque(itertools.islice(batches, int(share * batch_count) - loader.batches_done), maxlen=0)
            saved.append((loader.state_dict(), next(batches)["input_ids"].clone()))
    return saved


def first_batch_seconds(corpus: Corpus, saved: tuple[dict, torch.Tensor] | None = None) -> float:
    """From before the files are listed. It includes Stoker's imports, but not torch's."""
    if corpus.kind == "text":
        tokenizer()
    start = time.perf_counter()
    with stoker_loader(corpus) as loader:
        if saved:
            loader.load_state_dict(saved[0])
        batches = iter(loader)
        batch = next(batches)
        elapsed = time.perf_counter() - start
        if saved and not torch.equal(batch["input_ids"], saved[1]):
            raise RuntimeError("the resumed stream gave another batch than the unbroken one")
    return elapsed


def peak_sizes(corpus: Corpus) -> tuple[float, int]:
    """The most megabytes of the process tree, and the most bytes of a pickled state, over one pass."""
    megabytes, state_bytes, samples = 0.0, 0, 0
    with stoker_loader(corpus) as loader:
        for step, batch in enumerate(loader):
            samples += consume(batch)
            if step % 200 == 0:
                megabytes = max(megabytes, tree_megabytes())
                state_bytes = max(state_bytes, len(pickle.dumps(loader.state_dict())))
    check_amount(samples, corpus)
    return megabytes, state_bytes
