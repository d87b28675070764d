"""The time correlation of a trajectory's features, over sliding windows of frames read from disk.

    python examples/time_correlation.py [TRAJECTORY.npy]

The file holds an array of (frames, atoms, 3) positions; without one, a random walk is made up. Reading,
computing features and correlating overlap, and each frame is processed once however many windows hold it.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import stoker


def read(frame):
    return torch.tensor(np.asarray(frame), dtype=torch.float32)


def features(frames):
    """For each frame, the direction from each atom to the next."""
    bonds = torch.stack(frames).diff(dim=1)
    return list(torch.nn.functional.normalize(bonds, dim=-1))


def correlation(windows):
    total, count = 0, 0
    for window in windows:
        total += (torch.stack(window) * window[0]).sum(-1).mean(-1)
        count += 1
    return (total / count).cpu()


def with_pipeline(trajectory, width, step, device):
    pipeline = stoker.Pipeline(trajectory).map(read).to(device).map_batches(features, 16, device)
    with pipeline.window(width, step) as windows:
        return correlation(windows)


def with_plain_loop(trajectory, width, step, device):
    starts = range(0, len(trajectory) - width + 1, step)
    return correlation(features([read(f).to(device) for f in trajectory[s : s + width]]) for s in starts)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trajectory", nargs="?", type=Path)
    parser.add_argument("--width", type=int, default=8)
    parser.add_argument("--step", type=int, default=2)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        path = options.trajectory or Path(folder, "walk.npy")
        if options.trajectory is None:
            np.save(path, np.random.default_rng(0).normal(size=(200, 32, 3)).cumsum(0))
        try:
            trajectory = np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            parser.error(f"cannot read {path}: {error}")
        shape = getattr(trajectory, "shape", ())
        if len(shape) != 3 or shape[1] < 2:
            parser.error(f"{path} must hold (frames, atoms, 3) with two atoms or more, but holds {shape}")
        if not 1 <= options.width <= len(trajectory) or options.step < 1:
            parser.error(f"--width must be from 1 to {len(trajectory)}, and --step at least 1")
        settings = (trajectory, options.width, options.step, options.device)
        result = with_pipeline(*settings)
        torch.testing.assert_close(result, with_plain_loop(*settings))
    for lag, value in enumerate(result.tolist()):
        print(f"lag {lag}: {value:.4f}")
    print("Equal to the plain loop's result.")


if __name__ == "__main__":
    main()
