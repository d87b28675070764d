"""Writes a state of each kind, with the batches that must follow it, for later releases to load.

    PYTHONPATH=tests python tests/resume/write_stored_states.py

It only adds files. One that exists stands for checkpoints that users hold, so it must never change.
"""

import json
from pathlib import Path

from stoker.state.serialize import FORMAT_VERSION
from support.resuming import Case, unbroken

STORED = Path(__file__).parent / "stored"
TWO = {"num_workers": 2}

# The loader, and the step among its checkpoints.
KINDS = {
    "seeded-shuffle": (Case("map", "shuffle", size=70, options={"batch_size": 24}), 2),
    "seeded-between-epochs": (Case("map", "shuffle"), 5),
    "distributed": (Case("map", "distributed", size=13), 7),
    "mixture": (Case("map", "mixture"), 7),
    "seeded-drawing-sampler": (Case("map", "drawing"), 2),
    "worker-streams": (Case("map", "sequential", "neither", {"num_workers": 1}), 2),
    "generator": (Case("map", "shuffle", "generator", TWO | {"executor": "thread"}), 2),
    "stateful-dataset-and-sampler": (Case("stateful map", "stateful sampler", options=TWO), 2),
    "replayed-stream": (Case("stream", options=TWO), 3),
    "stateful-stream": (Case("stateful stream", options=TWO | {"persistent_workers": True}), 8),
    "stateful-iterator": (Case("stateful iterator", options={"snapshot_every_n_steps": 2}), 3),
    "bad-samples": (Case(options={"on_error": "replace"}, bad=(1, 5)), 2),
}

if __name__ == "__main__":
    folder = STORED / f"v{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, (case, step) in KINDS.items():
        if not (path := folder / f"{name}.json").exists():
            expected, points = unbroken(case)
            epoch, done, state, _ = points[step]
            path.write_text(
                json.dumps({"epoch": epoch, "state": state, "rest": expected[epoch][done:]}) + "\n"
            )
