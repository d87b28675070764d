"""The program that an OutsideWatcher runs."""

import json
import sys

from stoker.observe.monitor import Monitor, Recording


def main() -> None:
    folder, interval, rank, worker, loader_id, pid = json.loads(sys.argv[1])
    # Each row is written at once, because Ray may kill a worker's children together with the worker.
    recording = Recording(Monitor(folder, interval, flush_interval=interval), rank, None, loader_id=loader_id)
    recording.watch(worker, pid)
    sys.stdin.buffer.read()
    recording.close()


if __name__ == "__main__":
    main()
