"""Joining a Ray cluster, or starting a local one that talks to nothing outside this machine."""

from __future__ import annotations

import logging
import os
import socket
from typing import Any
from urllib.parse import urlsplit

from stoker._compat.ray import kept_to_this_machine
from stoker.errors import StokerError

ANSWER_SECONDS = 5.0
# A client's HTTP/2 greeting and empty settings. A gRPC server answers with its own settings frame.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_SETTINGS_FRAME = b"\4"
_QUIET = {"logging_level": logging.ERROR}


def import_ray() -> Any:
    try:
        import ray
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise ModuleNotFoundError(
            "Workers on Ray need the ray package, which is not installed: pip install 'stoker[ray]'",
            name="ray",
        ) from None
    return ray


def split_address(address: str) -> tuple[str, int]:
    if "://" in address:
        raise ValueError(
            f"{address!r} is a Ray Client address, which would send every batch through a proxy. Run "
            "`ray start --address=HEAD:PORT` on the trainer's machine, and pass HEAD:PORT."
        )
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f'A Ray address is "HOST:PORT", "auto" or "local", got {address!r}')


def join(ray: Any, address: str) -> None:
    if address != "auto":
        _check_answers(address)
    try:
        ray.init(address, **_QUIET)
    except Exception as error:
        raise ConnectionError(
            f"Cannot join the Ray cluster at {address}: {error.__cause__ or error}\nThe trainer's machine "
            "must itself be a node of it, with the same versions of Ray and Python, and the same token."
        ) from error


def start_local(ray: Any) -> None:
    try:
        with kept_to_this_machine(ray):
            ray.init("local", include_dashboard=False, **_QUIET)
    except Exception as error:
        raise StokerError(f"A local Ray could not be started: {error}") from error


def _check_answers(address: str) -> None:
    """Ray itself would keep trying for many minutes, also at a port that is some other server's."""
    try:
        with socket.create_connection(split_address(address), ANSWER_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
                return
            connection.sendall(_GREETING)
            with connection.makefile("rb") as answer:
                if answer.read(4)[3:] == _SETTINGS_FRAME:
                    return
        reason = "what listens there is not Ray's head"
    except OSError as error:
        reason = str(error)
    raise ConnectionError(
        f"No Ray cluster answers at {address} ({reason}). Use the address that `ray start --head` printed."
    )
