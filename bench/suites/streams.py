"""Streams from files: beside Hugging Face, Zephon and WebDataset, on S3, at a resume, and as they grow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

from bench.harness import Options, Table, cell, in_fresh_process, interleave, progress, times, with_spread
from bench.stream_contenders import CANDIDATES, grid
from bench.stream_measure import (
    checkpoints,
    first_batch_seconds,
    pass_rates,
    peak_sizes,
    s3_rates,
    tokenizer_rates,
)
from bench.stream_workloads import Corpus
from bench.suites.throughput import CLOSE_BEHIND, described
from bench.workloads import CORES

TOKENIZER = "the tokenizer alone"
TOKENIZER_SETTINGS = grid(processes=(1, CORES), texts_a_call=(32, 256))
LATENCIES = {"S3": 0.0, "S3 + 50 ms": 0.05}


@dataclass(frozen=True)
class Case:
    """A corpus, and the peers that read it too."""

    full: Corpus
    peers: tuple[str, ...]
    unit: str = "million tokens"
    scale: float = 1e6

    def corpus(self, options: Options) -> Corpus:
        return written(self.full.shrunk(4 if options.quick else 1))

    def small(self) -> Corpus:
        """For the warm-up and the check of the batches."""
        return written(replace(self.full.shrunk(8), files=2 * CORES))

    def trial(self) -> Corpus:
        """For the search."""
        return written(self.full.shrunk(8))


HUGGING_FACE = ("Hugging Face, Arrow format", "Hugging Face, numpy format")
CASES = {
    "parquet": Case(Corpus("parquet", 16 * CORES, 8_000_000), (*HUGGING_FACE, "Zephon")),
    "text": Case(Corpus("text", 8 * CORES, 3_000_000), (TOKENIZER,)),
    "tar": Case(Corpus("tar", 8 * CORES, 384), ("WebDataset",), "photographs", 1),
}


def written(corpus: Corpus) -> Corpus:
    if not corpus.is_written():
        progress(f"writing {corpus.folder}")
        in_fresh_process(Corpus.write, corpus, timeout=1200)
    return corpus


def rates_call(name: str, candidates: list[dict], corpus: Corpus, case: Case) -> tuple:
    if name == TOKENIZER:
        return tokenizer_rates, candidates, corpus
    return pass_rates, name, candidates, corpus, case.small()


def best_settings(peer: str, case: Case) -> dict:
    candidates = TOKENIZER_SETTINGS if peer == TOKENIZER else CANDIDATES[peer]
    # The first is run twice, since a process's first large pass pays for memory that later ones reuse.
    _, *rates = in_fresh_process(*rates_call(peer, [candidates[0], *candidates], case.trial(), case))
    for settings, rate in zip(candidates, rates, strict=True):
        progress(f"  {peer} {described(settings)}: {cell(rate / case.scale)}")
    return candidates[rates.index(max(rates))]


def measure(case: Case, settings: dict[str, dict], options: Options) -> dict[str, list[float]]:
    """The rates of Stoker, of Stoker on S3 and of the peers, which all take turns."""
    corpus = case.corpus(options)
    calls = {name: rates_call(name, [chosen], corpus, case) for name, chosen in settings.items()}
    calls |= {name: (s3_rates, latency, corpus, case.small()) for name, latency in LATENCIES.items()}
    runs = interleave(calls, 1)
    first = {peer: runs[peer][0][0] for peer in case.peers if peer in runs}
    slow = [peer for peer, rate in first.items() if rate < CLOSE_BEHIND * max(first.values())]
    again = {name: call for name, call in calls.items() if name not in slow}
    for name, more in interleave(again, options.repeats - 1).items():
        runs[name] += more
    return {name: [rate / case.scale for (rate,) in repeats] for name, repeats in runs.items()}


def rates(options: Options) -> Iterator[Table]:
    beside_peers, on_s3 = [], []
    for workload, case in CASES.items():
        if not options.wants(workload):
            continue
        progress(workload)
        settings = {"Stoker": {"num_workers": CORES}}
        if not options.stoker_only:
            settings |= {peer: best_settings(peer, case) for peer in case.peers}
        runs = measure(case, settings, options)
        ours = median(runs["Stoker"])
        beside_peers += [
            {
                "workload: loader": f"{workload}: {name}",
                "settings": described(chosen),
                "a second": f"{with_spread(runs[name])} {case.unit}",
                "Stoker's ratio": None if name == "Stoker" else times(ours / median(runs[name])),
                "_rates": runs[name],
            }
            for name, chosen in settings.items()
        ]
        row = {"workload": f"{workload}, {case.unit}", "local": with_spread(runs["Stoker"])}
        row |= {name: with_spread(runs[name]) for name in LATENCIES}
        row |= {f"{name}, of local": f"{median(runs[name]) / ours:.0%}" for name in LATENCIES}
        on_s3.append(row)
    yield Table(
        "One shuffled pass over files",
        beside_peers,
        "From the loader's construction to the end of the pass, so the start of workers and the filling of "
        "shuffle buffers count, and padding does not. Every loader's batches are checked. Parquet holds "
        "tokenised documents and text is JSON Lines; both become batches of 8 packed rows of 4,096 tokens, "
        "with positions and labels. Tar holds JPEGs, which get the work of the photos workload. A peer's "
        "settings are the best of a search on an eighth of the data, with a shuffle buffer of 12,000 "
        "documents, 2,000 rows or 1,000 photographs. In Arrow format, Hugging Face gets a packer and a "
        "batcher that are written for Arrow's buffers. In numpy format it gets `stoker.pack` and torch's "
        "loader. Zephon uses its own packer. The tokenizer is a byte-level BPE of 32,000 tokens; alone, it "
        "has its texts in memory and packs nothing. A figure without ± is one run, of a slower peer.",
    )
    yield Table(
        "The same pass from S3, a second",
        on_s3,
        "Through s3fs, from a server on loopback that shares the loader's cores and delays each request. "
        "The time includes listing the files.",
    )


def resume(options: Options) -> Table:
    progress("resume")
    corpus, shares = CASES["parquet"].corpus(options), (0.1, 0.9)
    saved = dict(zip(shares, in_fresh_process(checkpoints, corpus, shares), strict=True))
    calls = {share: (first_batch_seconds, corpus, saved.get(share)) for share in (0, *shares)}
    runs = interleave(calls, options.repeats)
    row = {"workload": "parquet"} | {f"at {share:.0%}": with_spread(runs[share]) for share in runs}
    row["90% to 10%"] = times(median(runs[0.9]) / median(runs[0.1]))
    note = "From construction to the first batch, which is checked against an unbroken pass."
    return Table("Seconds to resume a stream", [row], note)


def memory(_: Options) -> Table:
    progress("memory")
    base = Corpus("parquet", 32, 2_000_000, distinct=2)  # a few times what the stream holds at once
    corpora = {
        f"{base.files} files, {base.files * base.size // 10**6} million tokens": base,
        "ten times the data in each file": replace(base, size=10 * base.size),
        "ten times the files": replace(base, files=10 * base.files),
    }
    sizes = {name: in_fresh_process(peak_sizes, written(corpus)) for name, corpus in corpora.items()}
    least, _ = next(iter(sizes.values()))
    rows = [
        {"parquet": name, "peak memory, MB": peak, "ratio": times(peak / least), "state, KB": state / 1e3}
        for name, (peak, state) in sizes.items()
    ]
    note = "The highest proportional set size of the process tree, and the largest pickled state, in a pass."
    return Table("A stream's memory and state", rows, note)


def many_files(options: Options) -> Table:
    progress("files")
    sizes = {"parquet": 250_000, "text": 100_000, "tar": 16}
    corpora = {kind: written(Corpus(kind, 10_000, size, distinct=16)) for kind, size in sizes.items()}
    calls = {kind: (first_batch_seconds, corpus) for kind, corpus in corpora.items()}
    runs = interleave(calls, options.repeats)
    rows = [{"workload": kind, "seconds": with_spread(seconds)} for kind, seconds in runs.items()]
    note = "From before the files are listed. They are hard links to 16 files, so all are in the page cache."
    return Table("The first batch from 10,000 local files", rows, note)


def run(options: Options) -> Iterator[Table]:
    yield from rates(options)
    for workload, measure_table in {"resume": resume, "memory": memory, "files": many_files}.items():
        if options.wants(workload):
            yield measure_table(options)
