"""The trainer's side of one actor."""

from __future__ import annotations

import math
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from concurrent.futures import Future
from functools import partial
from itertools import starmap
from typing import Any

from stoker import job
from stoker._compat.ray import node_affinity
from stoker.engine.capacity import Capacity
from stoker.engine.process.inspection import describe_exit
from stoker.engine.protocol import Death, Result
from stoker.engine.ray.actor import ActorReply, Location, StokerWorker
from stoker.engine.ray.agent import ExitInfo, StokerNodeAgent
from stoker.engine.ray.connection import Pending, RayConnection
from stoker.engine.ray.placement import Placement, describe
from stoker.engine.ray.pool import Pool
from stoker.engine.status import Activity, Phase
from stoker.errors import StokerError
from stoker.interrupts import Bell

START_SECONDS = 60.0
_ENVIRONMENT_SECONDS = 660.0  # Ray gives up on a runtime_env after 600
_ANSWER_SECONDS = 2.0
STARTING = Activity(Phase.STARTING, -1, -1, 0.0, 0)
_CRASHES = {"Segmentation fault": signal.SIGSEGV, "Aborted": signal.SIGABRT, "Bus error": signal.SIGBUS}


class ActorHandle:
    """One worker actor, from its creation to its death. Private methods run on the connection's thread."""

    def __init__(self, connection: RayConnection, placement: Placement, is_extra: bool = False) -> None:
        self.connection, self.placement, self.node = connection, placement, placement.node
        self.is_extra = is_extra  # it serves a second iterator, and reserves no core
        self.pool = Pool()  # where replies are copied to
        self.bell = Bell()  # rung at each reply, and at the death
        self.partial_replies: deque[ActorReply] = deque()  # the finished parts of requests that are stalled
        self.is_starting = True  # it has not finished a `start_pass` of its present job
        self.is_ending = False
        self.ended: Pending[Death] = Pending()
        self.next_generation = 0  # generations go on rising from one job to the next
        self._claim = threading.Lock()  # free while the actor is on offer
        self._claim.acquire()
        self.agent: Any = None
        self._location: Location | None = None
        self._cancelled = 0
        connection.check()
        environment = placement.options.get("runtime_env") or connection.ray.get_runtime_context().runtime_env
        self._allowed = _ENVIRONMENT_SECONDS if environment else START_SECONDS
        self.due = time.monotonic() + self._allowed  # when it must have started; inf once it has
        path = [os.path.abspath(entry) for entry in sys.path]
        self._actor = connection.remote(StokerWorker).options(**placement.options).remote(path, job.name())
        connection.actors.add(self)
        connection.when_done(self._actor.locate.remote(), self._located)

    def offer(self) -> None:
        """Leave this actor to whoever first calls `claim`."""
        self._claim.release()

    def claim(self) -> bool:
        return self._claim.acquire(blocking=False)

    def call(self, method: str, *args: Any) -> Pending[Any]:
        """Call the actor. An error means that it is dying, and that `ended` will say why."""
        self.connection.check()
        pending: Pending[Any] = Pending()
        reference = getattr(self._actor, method).remote(*args)
        self.connection.when_done(reference, partial(self._answered, method, pending))
        return pending

    def check_started(self) -> None:
        if time.monotonic() >= self.due:
            raise StokerError(
                f"Ray has not started a worker in {self._allowed:g} seconds. It needs "
                f"{describe(self.placement.demand)}: `ray status` shows whether other jobs hold them, and "
                "whether any node fits actor_options."
            )

    def cancel(self, generation: int) -> None:
        self._cancelled = generation
        self.next_generation = max(self.next_generation, generation)  # it may be past the last request's
        self.connection.post(self._cancel)

    def activity(self) -> Activity | None:
        """None if its node is silent, which is no sign that the worker is stuck. Ray reports a lost node."""
        return self._ask_agent("activity") if self._location else STARTING

    def stack(self) -> str:
        if self._location is None:
            return "Ray is still starting the worker."
        return self._ask_agent("stack") or "The worker's node did not answer."

    @property
    def pid(self) -> int | None:
        return self._location and self._location.pid

    def capacity_of_node(self, pids: list[int], bytes_ahead: int) -> Capacity | None:
        """For more workers like these, which are on this actor's node."""
        found: Capacity | None = self._ask_agent("capacity", pids, bytes_ahead)
        return found

    def _ask_agent(self, method: str, *args: Any) -> Any:
        """Without arguments, the question is about this actor."""
        if self._location is None or self.connection.is_lost:
            return None
        answer: Pending[Any] = Pending()
        reference = getattr(self.agent, method).remote(*args or [self._location.folder])
        self.connection.when_done(
            reference, lambda done: answer.set(None if done.exception() else done.result())
        )
        return answer.result() if answer.wait(_ANSWER_SECONDS) else None

    def dismiss(self) -> Pending[None]:
        """Kill the actor. The result is set once Ray has been told, and `ended` once it is gone."""
        return self.connection.post(self._end, None)

    def _located(self, done: Future[Location]) -> None:
        self.due = math.inf
        if done.exception() or self.is_ending:
            self._end(done.exception())
            return
        location = done.result()
        self.connection.suspect_nodes.discard(location.node)
        agent = self._agent_on(location.node)
        self.connection.when_done(agent.watch.remote(location.folder, location.pid), self._watched)
        self.agent, self._location, self.node = agent, location, location.node
        self._actor.set_agent.remote(agent)

    def _agent_on(self, node: str) -> Any:
        connection = self.connection
        if node not in connection.agents:
            options = connection.remote(StokerNodeAgent).options(
                num_cpus=0,
                enable_task_events=False,
                scheduling_strategy=node_affinity(connection.ray, node, may_go_elsewhere=False),
                runtime_env=self.placement.options.get("runtime_env"),
            )
            connection.agents[node] = options.remote()
        return connection.agents[node]

    def _watched(self, done: Future[None]) -> None:
        self._cancel()  # one may have come before the agent did
        self._listen(done)

    def _listen(self, done: Future[Any]) -> None:
        if self.is_ending or self._location is None or self.connection.is_lost:
            return
        if isinstance(error := done.exception(), self.connection.ray.exceptions.RayError):
            if not isinstance(error, self.connection.ray.exceptions.RayTaskError):
                self._forget_agent()
                self._end(error)
            return  # or else it cannot see this worker's files, and we do without
        if partial_reply := done.result():
            self.partial_replies.append(self._copied_out(pickle.loads(partial_reply)))
            self.bell.ring()
        self.connection.when_done(self.agent.partial_reply.remote(self._location.folder), self._listen)

    def _cancel(self) -> None:
        if self._cancelled and self._location and not (self.is_ending or self.connection.is_lost):
            self.agent.cancel.remote(self._location.folder, self._cancelled)

    def _answered(self, method: str, pending: Pending[Any], done: Future[Any]) -> None:
        try:
            value = done.result()
            if self.is_ending:  # its death may have been reported, and no reply must follow that
                raise StokerError("The worker has been dismissed.")
            self.is_starting &= method != "start_pass"
            pending.set(self._copied_out(value) if method == "serve" else value)
        except BaseException as error:
            pending.set(error=error.with_traceback(None))
            self._end(error)
        self.bell.ring()

    def _copied_out(self, reply: ActorReply) -> ActorReply:
        """Its rows become results, in the trainer's memory and on the trainer's clock."""
        own, offset = self.pool.own, time.monotonic() - reply.clock
        results = list(starmap(Result, reply.rows))
        for result in results:
            result.value, result.started = own(result.value), result.started + offset
        return reply._replace(rows=results)

    def _end(self, error: BaseException | None) -> None:
        if self.is_ending:
            return
        self.is_ending, connection = True, self.connection
        if connection.is_lost or self._location is None:
            connection.kill(self._actor)
            self._report(error, None)
            return
        if not isinstance(error, connection.ray.exceptions.RayActorError):  # which would hide how it ended
            connection.kill(self._actor)
        connection.when_done(self.agent.finish.remote(self._location.folder), partial(self._finished, error))

    def _finished(self, error: BaseException | None, done: Future[ExitInfo]) -> None:
        connection, failure = self.connection, done.exception()
        if failure and not isinstance(failure, connection.ray.exceptions.RayTaskError):
            connection.suspect_nodes.add(str(self.node))
            self._forget_agent()
        try:
            connection.kill(self._actor)
            if not any(other.agent is self.agent for other in connection.actors - {self}):
                self._forget_agent()
                connection.kill(self.agent)
        finally:
            self._report(error, None if failure else done.result())

    def _forget_agent(self) -> None:
        if self.connection.agents.get(str(self.node)) is self.agent:
            del self.connection.agents[str(self.node)]

    def _report(self, error: BaseException | None, info: ExitInfo | None) -> None:
        activity, stack = info or (STARTING if self.is_starting else None, "")
        is_fatal = bool(getattr(error, "actor_init_failed", False)) or isinstance(
            error, self.connection.ray.exceptions.RuntimeEnvSetupError
        )
        if where := self._location:
            cause = f"DataLoader worker (pid {where.pid} on {where.host}) {_how_it_ended(error, info)}"
        else:
            cause = f"A DataLoader worker could not be started: {error}"
        try:
            self.connection.actors.discard(self)
            self.connection.end_if_unused()  # first, so that whoever waits for the last actor waits for this
        finally:
            self.ended.set(Death(-1, cause, activity, is_fatal, stack))
            self.bell.ring()


def _how_it_ended(error: BaseException | None, info: ExitInfo | None) -> str:
    lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
    said = " ".join(lines[1:] or lines)[:600]
    if info is None:
        return f"was lost, perhaps with its node. Ray says: {said}"
    if "SYSTEM_ERROR" not in said and "unavailable" not in said:  # Ray knows more than that it is gone
        return f"ended. Ray says: {said}"
    for text, number in _CRASHES.items():
        if f"Python error: {text}" in info.stack:
            return describe_exit(-number)
    return "ended without a word, as by SIGKILL or os._exit()."
