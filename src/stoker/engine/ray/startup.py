"""Joining a Ray cluster, or starting a local one that talks to nothing outside this machine."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from stoker._compat import ray as ray_private
from stoker.errors import StokerError

ANSWER_SECONDS = 5.0
# A client's HTTP/2 greeting and empty settings. A gRPC server answers with its own settings frame.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_SETTINGS_FRAME = b"\4"
_QUIET = {"logging_level": logging.ERROR}
_VERSIONS = "Ray 2.10 to 2.61 are known to work."
_NO_CLIENT = (
    "which would send every batch through a proxy. Run `ray start --address=HEAD:PORT` on the trainer's "
    "machine, and use the address HEAD:PORT."
)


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


def check_usable(ray: Any) -> None:
    if missing := ray_private.missing_for_placement(ray):
        raise StokerError(
            f"Stoker cannot place workers with Ray {ray.__version__}, which lacks {missing}. {_VERSIONS}"
        )
    if ray_private.is_client(ray):
        raise StokerError(
            f"This program has joined Ray at a ray:// address, through Ray Client, {_NO_CLIENT}"
        )


def chosen_address(address: str | None) -> str:
    """RAY_ADDRESS also comes before "auto", as in Ray, so that it is checked like any other."""
    if address is None or address == "auto":
        return os.environ.get("RAY_ADDRESS") or address or "local"
    return address


def split_address(address: str) -> tuple[str, int]:
    if "://" in address:
        raise ValueError(f"{address!r} is a Ray Client address, {_NO_CLIENT}")
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f'A Ray address is "HOST:PORT", "auto" or "local", got {address!r}')


def is_same_head(ray: Any, joined: str, address: str) -> bool:
    """Whether the address is another way to write that of the cluster which has been joined."""
    (joined_host, joined_port), (host, port) = split_address(joined), split_address(address)
    if port != joined_port or host == joined_host:
        return port == joined_port
    names = {joined_host}
    for node in ray.nodes():
        if node["NodeManagerAddress"] == joined_host:
            hostname = node["NodeManagerHostname"].lower()
            names |= {hostname, hostname.split(".")[0]}
    if joined_host == ray.util.get_node_ip_address():
        names |= {"localhost", "127.0.0.1", "::1"}
    return host in names or not _resolved(host).isdisjoint(_resolved(joined_host))


def _resolved(host: str) -> set[object]:
    try:
        return {entry[4][0] for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()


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


def start_local(ray: Any, folders: Mapping[str, str]) -> None:
    """`folders` are the environment variables that tell Ray where to write."""
    if missing := ray_private.missing_for_local_start(ray):
        raise StokerError(
            f"Stoker does not start Ray {ray.__version__}, which lacks {missing} and so might contact "
            f"outside addresses. Call ray.init() yourself first, or use another version. {_VERSIONS}"
        )
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback, and look up no outside address
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
        **folders,
    }
    try:
        with _environment(variables), ray_private.kept_to_this_machine(ray):
            ray.init("local", include_dashboard=False, **_QUIET)
    except Exception as error:
        raise StokerError(f"A local Ray could not be started: {error}") from error


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(os.environ.update, {name: os.environ[name] for name in variables if name in os.environ})
        for name, text in variables.items():
            undo.callback(os.environ.pop, name, None)
            os.environ[name] = text
        yield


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
