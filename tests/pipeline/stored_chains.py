"""A chain for each kind of source and stage. Run as a script, this writes the samples of the present format.

A sample in stored/ never changes once its format is released.
"""

import json
import random
import threading
from pathlib import Path

from pipeline_parts import Cursor, FromTheTop, OwnIterator, Packer, Shuffle, Stream, noisy, stored, with_group

import stoker
from stoker import Pipeline

FOLDER = Path(__file__).parent / "stored"


class HasStatefulIterator:
    def __iter__(self):
        return OwnIterator(9)


class StatefulSequence:
    def __init__(self):
        self.total = 0

    def __len__(self):
        return 9

    def __getitem__(self, index):
        self.total += index
        return self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Padded(Cursor):
    def __init__(self, size):
        super().__init__(size)
        self.state["padding"] = "-" * 33_000


class Counter:
    def __init__(self):
        self.calls = 0

    def __call__(self, item):
        self.calls += 1
        return item + 100 * self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def unordered():
    """Item 0 is held up until the last has been started."""
    go = threading.Event()

    def hold_first(number):
        if number == 8:
            go.set()
        return number if number or go.wait(0.2) else 0

    return Pipeline(Cursor(9)).map(hold_first, 3, in_order=False)


def loader(**options):
    return stoker.DataLoader(range(18), 2, shuffle=True, collate_fn=list, **options)


CHAINS = {
    "sequence": lambda: Pipeline(range(9), seed=1).map(noisy).filter(lambda x: x % 4).batch(2),
    "replayed": lambda: Pipeline(Stream(9), seed=1).map(noisy, 2),
    "one-shot": lambda: stoker.prefetch({"id": n, "text": "é" * n} for n in range(9)),
    "stateful": lambda: stoker.prefetch(Cursor(9)),
    "from the top": lambda: Pipeline(FromTheTop(9)),
    "own iterator": lambda: Pipeline(OwnIterator(9)),
    "stateful iterator": lambda: Pipeline(HasStatefulIterator()),
    "stateful sequence": lambda: Pipeline(StatefulSequence()),
    "loader": lambda: Pipeline(loader(seed=1)).unbatch().prefetch(),
    "nested": lambda: Pipeline(Pipeline(Stream(9), seed=2).map(noisy).window(2)).unbatch(),
    "unordered": unordered,
    "unordered then batches": lambda: unordered().map_batches(list, 4),
    "apply": lambda: Pipeline(Cursor(9), seed=1).map(noisy).apply(Packer()),
    "unbatch": lambda: Pipeline(range(6)).map(range).unbatch().map(lambda n: iter([n, -n])).unbatch(),
    "window": lambda: Pipeline(Stream(9), seed=1).map(noisy).window(3, partial=True),
    "gaps": lambda: Pipeline(range(20), seed=1).map(noisy).window(2, 3),
    "map_batches": lambda: Pipeline(Cursor(9), seed=1).map(noisy).map_batches(with_group, 4),
    "to": lambda: Pipeline(range(9)).to("cpu", Counter()),
}
SINCE_VERSION_2 = {
    "large source": lambda: Pipeline(Padded(9)),
    "large stage": lambda: Pipeline([str(n) * 9000 for n in range(9)], 1).apply(Shuffle(5)).map(min),
    "global generators": lambda: Pipeline(range(3), 1).map(lambda _: random.sample(range(9), 3)).unbatch(),
}


def samples_of(build, steps):
    """States after some numbers of items and after the pass, each with the items that must follow it."""
    pipeline = build()
    states, items = {0: stored(pipeline)}, []
    for item in pipeline:
        items.append(item)
        states[len(items)] = stored(pipeline)
    samples = [{"state": states[step], "rest": items[step:]} for step in steps(len(items))]
    if build is not CHAINS["one-shot"] and len(samples) > 1:
        samples.append({"state": stored(pipeline), "rest": list(pipeline)})
    return samples


if __name__ == "__main__":
    version = Pipeline(()).state_dict()["format_version"]
    found = {name: samples_of(build, lambda last: (0, 2, 3, last)) for name, build in CHAINS.items()}
    if version > 1:
        found |= {name: samples_of(build, lambda last: (2,)) for name, build in SINCE_VERSION_2.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(samples)}" for name, samples in found.items()]
    (FOLDER / f"version-{version}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
