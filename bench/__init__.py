"""Stoker's benchmarks. Run `python -m bench --help`; `bench.suites` says how to add one."""
