"""A stand-in for the host that `stoker.rank_share` reads."""

import os
import re

from stoker import rank_share

LAUNCHERS_VARIABLES = re.compile(
    r"(SLURM|OMPI|MPI|MV2|LOCAL|MASTER|TORCHELASTIC|LT)_|(WORLD_SIZE|RANK|\w+_NUM_THREADS)$"
)


def unlaunched_environment():
    """This process's, without what a launcher of the tests themselves may have set."""
    return {name: value for name, value in os.environ.items() if not LAUNCHERS_VARIABLES.match(name)}


def pretend_host(monkeypatch, folder, *, cores=64, mask=None, groups="0::/", files=(), **variables):
    """A host whose /proc/self/cgroup is `groups`, with `files` in /sys/fs/cgroup. `mask` counts cores."""
    contents = {f"sys/fs/cgroup/{name}": text for name, text in dict(files).items()}
    for name, text in {"proc/self/cgroup": groups, **contents}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(rank_share, "_ROOT", folder)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(mask or cores)), raising=False)
    for name in os.environ.keys() - unlaunched_environment().keys():
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
