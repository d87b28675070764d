"""Sources, stages and checks that the pipeline's tests share."""

import json

import stoker


class Stream:
    """Iterable again and again, with no state and no indexing."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class Cursor:
    """A stateful source that goes on changing the dict that it returns."""

    def __init__(self, size):
        self.size, self.state, self.reads, self.closed = size, {"at": [0]}, 0, 0

    def __iter__(self):
        while self.state["at"][0] < self.size:
            self.reads += 1
            self.state["at"][0] += 1
            yield self.state["at"][0] - 1
        self.state["at"][0] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def close(self):
        self.closed += 1


class Packer:
    """Repeats each number 0 to 6 times and gives pairs, so a push gives none, one or several."""

    def __init__(self):
        self.held = []

    def push(self, number):
        self.held += [number] * (number % 7)
        while len(self.held) >= 2:
            yield self.held.pop(0) + self.held.pop(0)

    def flush(self):
        rest, self.held = self.held * 2, []
        return rest

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


def stored(pipeline):
    return json.loads(json.dumps(pipeline.state_dict()))


def run_with_states(pipeline):
    """The items of a pass, and the state before the first and after each."""
    items, states = [], [stored(pipeline)]
    for item in pipeline:
        items.append(item)
        states.append(stored(pipeline))
    return items, states


def resumed(build, state):
    pipeline = build()
    pipeline.load_state_dict(state)
    return pipeline


class OwnIterator(Cursor):
    """A stateful source that is its own iterator."""

    def __iter__(self):
        return self

    def __next__(self):
        return next(Cursor.__iter__(self))


class FromTheTop:
    """A stateful source that starts from the top unless a state was just loaded, and never resets."""

    def __init__(self, size):
        self.size, self.at, self.start = size, 0, 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < self.size:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.start or self.at}

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class Shuffle:
    """A shuffle buffer, which counts how often its state is asked for."""

    def __init__(self, size, draw=lambda size: int(stoker.context().rng.integers(size))):
        self.size, self.draw, self.rows, self.saves = size, draw, [], 0

    def push(self, row):
        self.rows.append(row)
        return [self.rows.pop(self.draw(self.size))] if len(self.rows) >= self.size else []

    def flush(self):
        rest, self.rows = self.rows, []
        return rest

    def state_dict(self):
        self.saves += 1
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def noisy(number):
    return number + int(stoker.context().rng.integers(1000))


def with_group(numbers):
    return [number + sum(numbers) for number in numbers]
