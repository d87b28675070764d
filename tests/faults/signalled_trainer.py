"""A trainer for test_signals.py: `python signalled_trainer.py SCENARIO START_METHOD FOLDER`."""

import json
import multiprocessing
import signal
import sys
import time
from pathlib import Path

import stoker
from support import faults
from support.faults import Fault, Faulty


def say(word):
    print(word, flush=True)


def save_on_signal(method, folder):
    """Each signal is waited for in the middle of a step. A worker's death would raise."""
    received, found = [], []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    loader = faults.loader(Faulty(), multiprocessing_context=method, prefetch_factor=1, max_retries=0)
    for batch in loader:
        if len(found) in (1, 3):
            count = len(received)
            say("ready")
            while len(received) == count:
                time.sleep(0.01)
        found.append(faults.plain(batch))
        if len(found) == 7:
            Path(folder, "saved.json").write_text(json.dumps([found, loader.state_dict()]))
            sys.exit()  # with the workers still running


def stick(method, folder):
    """One worker is a replacement that holds the GIL, one is stopped, and one is idle."""
    injected = [
        Fault(folder, "exit", index=0),
        Fault(folder, "gil", index=1),
        Fault(folder, "sigstop", index=4),
    ]
    loader = faults.loader(Faulty(*injected), multiprocessing_context=method, num_workers=3, timeout=0.1)
    batches = iter(loader)
    while not all(fault.strikes for fault in injected):
        try:
            next(batches)
        except RuntimeError:
            continue
    return loader, batches


def main(scenario, method, folder):
    if scenario == "save":
        save_on_signal(method, folder)
    elif scenario == "interrupt":
        loader = faults.loader(Faulty(Fault(folder, "hang")), multiprocessing_context=method)
        try:
            for number, _ in enumerate(loader):
                if number == faults.BAD // faults.BATCH - 1:
                    say("ready")
        except KeyboardInterrupt:
            Path(folder, "saved.json").write_text(json.dumps(loader.state_dict()))
    elif scenario == "exit":
        thread = stoker.Pipeline([1, 2]).map(lambda n: n == 1 or faults.strike("hang"), num_workers=1)
        main.alive = (stick(method, folder), items := iter(thread), next(items))
    else:
        if method == "forkserver":
            multiprocessing.set_forkserver_preload(["support.faults"])
        main.alive = (
            stick(method, folder)
            if scenario == "stuck"
            else iter(faults.loader(Faulty(), multiprocessing_context=method))
        )
        say("ready")
        time.sleep(600)


if __name__ == "__main__":
    main(*sys.argv[1:])
elif sys.argv[1:2] == ["importing"]:
    time.sleep(600)  # a spawned worker whose imports take long
