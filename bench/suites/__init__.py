"""Each module here is a suite, which `python -m bench` finds by its name.

A suite has a one-line docstring and a generator `run(options)` of tables:

    from bench.harness import Table, interleave, ratio_cells

    def rate(library):              # at module level: it runs in a fresh process
        ...

    def run(options):
        if options.wants("rows"):   # --only; see also .quick, .stoker_only and .repeats
            runs = interleave({name: (rate, name) for name in ("stoker", "torch")}, options.repeats)
            ratio = median(runs["stoker"]) / median(runs["torch"])
            yield Table("Samples a second", [{"workload": "rows", **ratio_cells(ratio, at_least=4)}])

Import optional packages inside functions, because every suite is imported to list it. `bench.measure` times
a loader and reads a process tree's memory, and `bench.workloads` has the datasets.
"""
