"""Each module here is a suite, which `python -m bench` runs once it is listed in `SECTIONS`.

A suite has a one-line docstring and a generator `run(options)` of tables:

    from bench.harness import Table, interleave, times

    def rate(library):              # at module level: it runs in a fresh process
        ...

    def run(options):
        if options.wants("rows"):   # --only; see also .quick, .stoker_only and .repeats
            runs = interleave({name: (rate, name) for name in ("Stoker", "torch")}, options.repeats)
            ratio = median(runs["Stoker"]) / median(runs["torch"])
            yield Table("Samples a second", [{"workload": "rows", "ratio": times(ratio)}])

Import optional packages inside functions, because every suite is imported to list it. `bench.measure` times
a loader and reads a process tree's memory, and `bench.workloads` has the datasets. For a difference of a few
percent, use `bench.measure.alternate`.
"""

# The headings of docs/benchmarks.md, and the suites under each.
SECTIONS = {
    "Beside the peers": ("throughput",),
    "Beside torch, with the same arguments": ("drop_in", "frameworks"),
    "Between epochs, and the number of workers": ("scheduling",),
    "The cache": ("cache", "shared_list"),
    "Streams from files": ("streams",),
    "Batches by length": ("buckets",),
    "Python calls": ("calls",),
    "Size and time": ("scaling", "resume"),
    "Other libraries' datasets": ("libraries",),
    "Faults": ("recovery",),
    "Ranks that end unevenly": ("uneven",),
    "Pipelines": ("pipeline",),
    "Ray": ("remote",),
    "Diagnosis": ("overhead", "report"),
    "The device stage": ("device",),
}
