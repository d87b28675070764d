"""Tasks and results between processes. What cannot be pickled fails its own task, and no other."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from stoker.engine.failure import Failure, annotate
from stoker.engine.protocol import Job, Request, Result, StartPass, WorkerEnv
from stoker.engine.status import Phase
from stoker.engine.worker import WorkerLoop
from stoker.interrupts import is_interrupt
from stoker.transport.codec import Packed, Place, decode, encode
from stoker.transport.names import Peer


class _BuiltinsPickler(pickle.Pickler):
    """A pickler that takes only numbers, strings and plain containers, which any process can unpickle."""

    def reducer_override(self, value: Any) -> NoReturn:
        raise pickle.PicklingError


def encode_message(message: StartPass | Request, place: Place, peer: Peer) -> StartPass | Request:
    """Payloads of builtins become one pickle, and any others are encoded one by one."""
    if isinstance(message, StartPass):
        return StartPass(_encode_payload(message.config, place, peer))
    generation, seqs, payloads, deaths, byte_limit, seconds_limit = message
    try:
        _BuiltinsPickler(file := io.BytesIO(), 5).dump(payloads)
        encoded: Any = file.getvalue()
    except (pickle.PicklingError, RecursionError):
        encoded = [_encode_payload(payload, place, peer) for payload in payloads]
    return Request(generation, seqs, encoded, deaths, byte_limit, seconds_limit)


def _encode_payload(payload: Any, place: Place, peer: Peer) -> Packed | Failure:
    try:
        return encode(payload, place, peer)
    except Exception as error:
        if is_interrupt(error):
            raise
        return Failure.of(error, "the trainer", "pickling a task for a worker")


def decode_result(result: Result, *, borrows: bool = False) -> None:
    """In the trainer, at delivery: undo `EncodingLoop.prepare`. See `decode` for `borrows`."""
    if isinstance(result.error, Failure):
        result.error = result.error.rebuild()
    elif result.error is None:
        try:
            result.value = decode(result.value, borrows)
        except Exception as error:
            if is_interrupt(error):
                raise
            result.value, result.error = None, error
            annotate(error, "a worker's result, which could not be unpickled")


class EncodingLoop(WorkerLoop):
    """A worker in another process: it decodes its tasks, and encodes what comes of them."""

    def __init__(
        self, load_job: Callable[[], Job], env: WorkerEnv, place: Place, peer: Peer = Peer.FORKED
    ) -> None:
        super().__init__(load_job, env)
        self._place, env.peer = place, peer
        self._pid = os.getpid()

    def let_through(self, error: BaseException) -> None:
        # Raised in the trainer, sys.exit() would end the run without a word. As a death it is reported.
        if isinstance(error, SystemExit) or os.getpid() != self._pid:
            raise error

    def config_of(self, message: StartPass) -> Any:
        return _decode_payload(message.config)

    def payloads_of(self, request: Request) -> tuple[Sequence[Any], dict[int, BaseException]]:
        if type(request.payloads) is bytes:
            return pickle.loads(request.payloads), {}
        payloads, failed = [], {}
        for seq, encoded in zip(request.seqs, request.payloads, strict=True):
            self.env.status.start(seq, Phase.SENDING)
            try:
                payloads.append(_decode_payload(encoded))
            except BaseException as error:
                self.let_through(error)
                payloads.append(None)
                failed[seq] = error
        return payloads, failed

    def preview(self, request: Request) -> Sequence[Any]:
        return self.payloads_of(request)[0] if type(request.payloads) is bytes else ()

    def prepare(self, result: Result) -> None:
        if result.error is None:
            try:
                if type(result.value) is not Packed:
                    self.env.status.enter(Phase.SENDING)
                    result.value = encode(result.value, self._place, self.env.peer)  # it drops the batch
                    if self.env.arena is not None:
                        self.env.arena.unshare(result.value.buffers)
                result.value, result.nbytes = result.value[:], result.value.nbytes
                return
            except BaseException as error:
                self.let_through(error)
                result.error, result.where = error, f"pickling the result for {result.where or 'a task'}"
        worker = f"DataLoader worker process {self.env.worker_id}"
        result.value, result.error = None, Failure.of(result.error, worker, str(result.where))


def _decode_payload(encoded: Packed | Failure) -> Any:
    if isinstance(encoded, Failure):
        raise encoded.rebuild()
    return decode(encoded)
