"""An executor whose workers do only what a test tells them to, on the test's own thread and clock."""

import random
from collections import deque

from stoker.engine.protocol import Death, Reply, Request, StartPass, WorkerEnv
from stoker.engine.status import Phase
from stoker.engine.worker import WorkerLoop


class Stalled(AssertionError):
    """The scheduler would wait for ever."""


class ScriptedExecutor:
    """`script(executor, timeout)` is called whenever the scheduler would block. It makes things happen."""

    message_seconds = 2e-4
    can_kill = True
    encodes = False

    def __init__(self, job, num_workers, script):
        self.job, self.num_workers, self.script = job, num_workers, script
        self.is_waiting = self.is_closed = False
        self.loops, self.inboxes, self.events = {}, {}, []
        self.requests, self.killed = [], []
        for worker in range(num_workers):
            self.start_worker(worker)

    def work(self, worker, *, seconds=1e-4, nbytes=100):
        """Have a worker handle its messages up to and including one request."""
        loop, inbox = self.loops[worker], self.inboxes[worker]
        while inbox and isinstance(inbox[0], StartPass):
            loop.start_pass(inbox.popleft())
        if inbox:
            request, results = inbox.popleft(), []
            handed_back = loop.serve(request._replace(seconds_limit=float("inf")), results.append)
            for result in results:
                result.seconds, result.nbytes = seconds, nbytes
            self.events.append(Reply(worker, request.generation, results, handed_back))
            loop.rest()

    def begin_task(self, worker):
        """Have a worker show that it is inside its first task, and go no further."""
        request = next(message for message in self.inboxes[worker] if isinstance(message, Request))
        self.loops[worker].env.status.start(request.seqs[0], Phase.FETCHING)

    def hand_back(self, worker):
        request = [message for message in self.inboxes[worker] if isinstance(message, Request)][-1]
        self.events.append(Reply(worker, request.generation, [], handed_back=True))

    def die(self, worker):
        self.events.append(Death(worker, "It died.", self.activity(worker)))
        self.inboxes[worker].clear()

    def busy(self):
        return list(filter(self.busy_with, self.inboxes))

    def busy_with(self, worker):
        return [each for each in self.inboxes[worker] if isinstance(each, Request)]

    def start_worker(self, worker):
        self.loops[worker] = WorkerLoop(lambda: self.job, WorkerEnv(worker, self.num_workers))
        self.inboxes[worker] = deque()

    def retire(self, worker):
        del self.loops[worker], self.inboxes[worker]
        self.events = [event for event in self.events if event.worker != worker]

    def send(self, worker, message):
        self.inboxes[worker].append(message)
        if isinstance(message, Request):
            self.requests.append((worker, message))

    def receive(self, timeout):
        if not self.events and timeout != 0:
            self.is_waiting = True
            self.script(self, timeout)
            self.is_waiting = False
        events, self.events = self.events, []
        return events

    def cancel(self, worker, generation):
        self.loops[worker].env.status.cancel_before(generation)

    def activity(self, worker):
        while (inbox := self.inboxes[worker]) and not self.busy_with(worker):  # an added worker starts
            self.loops[worker].start_pass(inbox.popleft())
        return self.loops[worker].env.status.read()

    def kill(self, worker):
        self.killed.append(worker)
        self.die(worker)

    def stack(self, worker):
        return "Its stack."

    def close(self, timeout):
        self.is_closed = True
        return True

    def primed(self):
        pass

    def wake(self):
        pass


def everyone_works(executor, timeout=None, **costs):
    if not executor.busy():
        raise Stalled
    for worker in executor.busy():
        executor.work(worker, **costs)


def at_random(seed, *, deaths=0.1, hand_backs=0.1):
    """A script in which one busy worker at a time works, dies or hands its work back."""
    rng = random.Random(seed)

    def script(executor, timeout):
        if not executor.busy():
            raise Stalled
        worker, draw = rng.choice(executor.busy()), rng.random()
        if draw < deaths:
            executor.begin_task(worker)
            executor.die(worker)
        elif draw < deaths + hand_backs:
            executor.hand_back(worker)
        else:
            executor.work(worker, seconds=rng.choice([1e-5, 1e-3, 1.0]), nbytes=rng.choice([10, 1 << 20]))

    return script
