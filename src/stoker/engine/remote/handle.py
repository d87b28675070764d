"""The trainer's side of one actor. Methods with an underscore run on the link's thread."""

from __future__ import annotations

import math
import os
import pickle
import sys
import threading
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from stoker.engine.protocol import Death
from stoker.engine.remote.actor import StokerWorker
from stoker.engine.remote.endings import cause_of_death
from stoker.engine.remote.link import Link
from stoker.engine.remote.messages import Answer, Hello
from stoker.engine.remote.placement import Spot, describe
from stoker.engine.remote.pool import Pool
from stoker.engine.remote.witness import Remains, StokerWitness
from stoker.errors import StokerError
from stoker.fetch.job import Phase, Progress

START_SECONDS = 60.0
_ENVIRONMENT_SECONDS = 660.0  # Ray gives up on a runtime_env after 600
_ANSWER_SECONDS = 2.0
_FRESH_SECONDS = 0.25
_CLOCK_DRIFT = 1e-4


class Handle:
    def __init__(self, link: Link, spot: Spot) -> None:
        self.link, self.spot, self.node = link, spot, spot.node
        self.pool: Pool | None = None  # where answers are copied to
        self.bell: threading.Event | None = None  # rung at each answer, and at the death
        self.overdue: deque[Answer] = deque()  # the finished parts of orders that are stalled
        self.is_starting = True  # it has not finished a `begin` of its present job
        self.ended: Future[Death] = Future()
        self.first_round = 0  # rounds go on rising from one job to the next
        self._is_ending = False
        self._unclaimed: list[bool] = []
        self._witness: Any = None
        self._wards: set[Handle] = set()  # all that share it
        self._hello: Hello | None = None
        self._cancelled = 0
        self._heard_at = now = time.monotonic()
        self._offset = math.inf  # from the worker's clock to ours
        self._seen: Progress | None = None  # the board as it last was, on the worker's clock
        self._progress = Progress(Phase.BOOTING, -1, -1, now, 0)
        link.check()
        has_environment = spot.options.get("runtime_env") or link.ray.get_runtime_context().runtime_env
        self._allowed = _ENVIRONMENT_SECONDS if has_environment else START_SECONDS
        self.due = now + self._allowed  # when it must have started; inf once it has
        path = [os.path.abspath(entry) for entry in sys.path]
        self._actor = link.remote(StokerWorker).options(**spot.options).remote(path)
        link.handles.add(self)
        link.when_done(self._actor.hello.remote(), self._greeted)

    def offer(self) -> None:
        """Make this a spare, for whoever first calls `claim`."""
        self._unclaimed.append(True)

    def claim(self) -> bool:
        try:
            return self._unclaimed.pop()
        except IndexError:
            return False

    def call(self, method: str, *args: Any, **kwargs: Any) -> Future[Any]:
        """The future stays pending if the actor dies; `ended` is then set."""
        self.link.check()
        result: Future[Any] = Future()
        reference = getattr(self._actor, method).remote(*args, **kwargs)
        self.link.when_done(reference, partial(self._answered, method, result))
        return result

    def wait(self, result: Future[Any], timeout: float | None) -> bool:
        """True if the result has come; False at the time-out, or if the actor is dead."""
        wait([result, self.ended], timeout, FIRST_COMPLETED)
        return result.done()

    def check_started(self) -> None:
        if time.monotonic() >= self.due:
            raise StokerError(
                f"Ray has not started a worker in {self._allowed:g} seconds. It needs "
                f"{describe(self.spot.demand)}: `ray status` shows whether other jobs hold them, and "
                "whether any node fits actor_options."
            )

    def cancel(self, round_number: int) -> None:
        self._cancelled = round_number
        self.link.post(self._cancel)

    def progress(self) -> Progress:
        """As of a moment ago, since it is asked for at every wait. `stack` brings it up to date."""
        if time.monotonic() - self._heard_at > _FRESH_SECONDS and (seen := self.ask_witness("progress")):
            self.note(seen)
        return self._progress

    def stack(self) -> str:
        if self._hello is None:
            return "Ray is still starting the worker."
        text, seen = self.ask_witness("stack") or ("The worker's node did not answer.", None)
        if seen:
            self.note(seen)
        return text

    def ask_witness(self, method: str) -> Any:
        witness = self._witness
        if witness is None or self._hello is None or self.link.is_lost:
            return None
        answer = getattr(witness, method).remote(self._hello.folder).future()
        if not wait([answer], _ANSWER_SECONDS).done:
            # Silence is no sign that the worker is stuck. If the node is lost, Ray will say so.
            self._heard_at, self._seen = time.monotonic(), None
            self._progress = self._progress._replace(since=self._heard_at)
            return None
        return None if answer.exception() else answer.result()

    def note(self, seen: Progress) -> None:
        self._heard_at = time.monotonic()
        if seen != self._seen:  # an unchanged board must compare equal, though the offset moves
            self._seen, self._progress = seen, seen._replace(since=seen.since + self._offset)

    def dismiss(self) -> Future[Any]:
        """Kill the actor. The result is set once Ray has been told, and `ended` once it is gone."""
        return self.link.post(self._end, None)

    def _greeted(self, done: Future[Hello]) -> None:
        self.due = math.inf
        if done.exception() or self._is_ending:
            self._end(done.exception())
            return
        hello = self._hello = done.result()
        self.node = hello.node
        self._heard(hello.clock)
        self._progress = Progress(Phase.STARTING, -1, -1, self._heard_at, 0)
        self.link.suspects.discard(hello.node)
        witness = self._witness = self._witness_of(hello.node)
        self.link.when_done(witness.adopt.remote(hello.folder, hello.pid), self._adopted)
        self._actor.meet.remote(witness)

    def _witness_of(self, node: str) -> Any:
        link = self.link
        if node not in link.witnesses:
            strategy = link.ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
            options = {"num_cpus": 0, "enable_task_events": False, "scheduling_strategy": strategy}
            environment = self.spot.options.get("runtime_env")
            actor = link.remote(StokerWitness).options(**options, runtime_env=environment).remote()
            link.witnesses[node] = (actor, set())
        actor, self._wards = link.witnesses[node]
        self._wards.add(self)
        return actor

    def _adopted(self, done: Future[None]) -> None:
        if self._cancelled:
            self._cancel()
        self._listen(done)

    def _listen(self, done: Future[Any]) -> None:
        if self._is_ending or self._hello is None or self.link.is_lost:
            return
        if isinstance(error := done.exception(), self.link.ray.exceptions.RayError):
            if isinstance(error, self.link.ray.exceptions.RayTaskError):
                return  # it cannot see this worker's files, so we do without
            self._forget_witness()
            self._end(error)
            return
        if letter := done.result():
            self.overdue.append(self._taken_in(pickle.loads(letter)))
            self._ring()
        self.link.when_done(self._witness.letter.remote(self._hello.folder), self._listen)

    def _cancel(self) -> None:
        if self._witness is not None and self._hello and not (self._is_ending or self.link.is_lost):
            self._witness.cancel.remote(self._hello.folder, self._cancelled)

    def _answered(self, method: str, result: Future[Any], done: Future[Any]) -> None:
        if self._is_ending:
            return
        try:
            value = done.result()
            self.is_starting &= method != "begin"
            if result.set_running_or_notify_cancel():
                result.set_result(self._taken_in(value) if method == "serve" else value)
        except BaseException as error:
            self._end(error)
        self._ring()

    def _taken_in(self, answer: Answer) -> Answer:
        self._heard(answer.clock)
        self._seen, self._progress = None, Progress(Phase.IDLE, -1, -1, self._heard_at, 0)
        own, offset = (self.pool or Pool()).own, self._offset
        results = [
            result._replace(value=own(result.value), started=result.started + offset)
            for result in answer.reply.results
        ]
        return answer._replace(reply=answer.reply._replace(results=results))

    def _heard(self, clock: float) -> None:
        """The quickest message so far gives the best reading of the clocks, which also drift apart."""
        before, self._heard_at = self._heard_at, time.monotonic()
        self._offset = min(self._heard_at - clock, self._offset + _CLOCK_DRIFT * (self._heard_at - before))

    def _end(self, error: BaseException | None) -> None:
        if self._is_ending:
            return
        self._is_ending = True
        link = self.link
        link.handles.discard(self)
        if link.is_lost or self._witness is None or self._hello is None:
            link.kill(self._actor)
            self._report(error, None)
            return
        if not isinstance(error, link.ray.exceptions.RayActorError):  # which would hide how it ended
            link.kill(self._actor)
        finishing = self._witness.finish.remote(self._hello.folder)
        link.when_done(finishing, partial(self._finished, error))

    def _finished(self, error: BaseException | None, done: Future[Remains]) -> None:
        link, failure = self.link, done.exception()
        if failure and not isinstance(failure, link.ray.exceptions.RayTaskError):
            link.suspects.add(str(self.node))
            self._forget_witness()
        self._wards.discard(self)
        try:
            link.kill(self._actor)
            if not self._wards:
                self._forget_witness()
                link.kill(self._witness)
        finally:
            self._report(error, None if failure else done.result())

    def _forget_witness(self) -> None:
        if self.link.witnesses.get(str(self.node), (None, None))[1] is self._wards:
            del self.link.witnesses[str(self.node)]

    def _report(self, error: BaseException | None, remains: Remains | None) -> None:
        progress = None
        if remains:
            self.note(remains.progress)
            progress = self._progress
        elif self.is_starting:
            progress = Progress(Phase.STARTING, -1, -1, time.monotonic(), 0)
        hopeless = bool(getattr(error, "actor_init_failed", False)) or isinstance(
            error, self.link.ray.exceptions.RuntimeEnvSetupError
        )
        cause = cause_of_death(self._hello, error, remains)
        self.ended.set_result(Death(-1, cause, progress, hopeless, remains.last_words if remains else ""))
        self._ring()

    def _ring(self) -> None:
        if bell := self.bell:
            bell.set()
