"""Resizing at random, and a random training loop that several loaders can be put through."""

import json
import random

from support.resuming import plain


class RandomAutoscaler:
    """Takes the `Autoscaler`'s place, and changes the count after some of the batches."""

    due_at = 0.0

    def __init__(self, seed, most=4, chance=0.3):
        self._draws, self._most, self._chance = random.Random(seed), most, chance
        self.count, self.resizes = self._draws.randint(1, most), 0

    def before_pass(self, tasks, starts_processes):
        pass

    def after_batch(self, scheduler):
        if self._draws.random() < self._chance:
            self.count = self._draws.randint(1, self._most)
        is_due = scheduler.resizer.wanted != self.count
        self.resizes += is_due
        return is_due


def random_loop(build, seed, *, passes=8, after_batch=None):
    """All that a trainer sees of `build()`, in a loop with set_epoch, break, unused iterators and resumes."""
    draws, loader, seen = random.Random(seed), build(), []
    sets_epochs = draws.random() < 0.6

    def note(event):
        errors = [(bad.index, bad.epoch, bad.batch) for bad in loader.errors]
        seen.append((event, loader.epoch, loader.batches_done, errors, loader.stats().errors))
        seen.append(json.dumps(loader.state_dict()))

    try:
        for number in range(passes):
            epoch, is_late = draws.choice([number] * 4 + [0, number + 3]), draws.random() < 0.3
            if draws.random() < 0.1:
                iter(loader)
            if sets_epochs and not is_late:
                loader.set_epoch(epoch)
            batches = iter(loader)
            if sets_epochs and is_late:
                loader.set_epoch(epoch)
            note("opened")
            stop = draws.choice([None] * 4 + [len(loader), len(loader) - 1, draws.randint(1, len(loader))])
            for step, batch in enumerate(batches, 1):
                note(plain(batch))
                if after_batch:
                    after_batch()
                if step == stop:
                    break
            note("left")
            if draws.random() < 0.25:
                state = json.loads(seen[-1])
                if draws.random() < 0.5:
                    loader.close()
                    loader = build()
                loader.load_state_dict(state)
    finally:
        loader.close()
    return seen
