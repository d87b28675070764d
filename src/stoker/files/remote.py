"""An fsspec filesystem that each process opens for itself, with retries, and with errors free of secrets."""

from __future__ import annotations

import os
import random
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from stoker.files.background import Job
from stoker.files.errors import FileChanged

T = TypeVar("T")

RETRY_PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds
REQUEST_SECONDS = 100.0
_MOST_UNRANGED_BYTES = 16 << 20  # of a file whose server answers each range with the whole of it
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotImplementedError, FileChanged)
# s3fs and botocore would each retry inside our retries, for many minutes in all.
_S3_CONFIG = {"max_pool_connections": 64, "retries": {"total_max_attempts": 1}}
_jitter = random.SystemRandom()  # the global generator is the user's

# A forked child must never free its parent's filesystems: closing their connections would take them out of
# the parent's event loop too, whose epoll descriptor it shares.
_kept: dict[int, Any] = {}


def without_secrets(text: str) -> str:
    """URLs lose their user, password and query."""
    text = re.sub(r"://[^/\s]*@", "://", text)
    text = re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", text)
    return re.sub(r"\?[^\s'\"=/]+=[^\s'\"]*", "", text)


def changed(name: str, listed: int, present: int) -> FileChanged:
    return FileChanged(f"{name} has changed: it had {listed:,} bytes when it was listed, and has {present:,}")


class Remote:
    """The way to one bucket or host. It holds no connection that a copy in another process would use."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self._is_s3 = url.startswith(("s3://", "s3a://")) and "::" not in url
        self._opened: dict[tuple[int, int], Any] = {}  # by process, and by thread unless it is asynchronous

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._url, self._options)

    def filesystem(self) -> Any:
        pid = os.getpid()
        for key in (pid, 0), (pid, threading.get_ident()):
            if key in self._opened:
                return self._opened[key]
        import fsspec

        options = dict(self._options)
        if self._is_s3:
            options["config_kwargs"] = {**_S3_CONFIG, **(options.get("config_kwargs") or {})}
        opened = fsspec.core.url_to_fs(self._url, **options)[0]
        if self._is_s3:
            opened.retries = 1
        if opened.async_impl:
            _kept[id(opened)] = opened
        return self._opened.setdefault((pid, 0) if opened.async_impl else key, opened)

    def call(self, name: str, action: Callable[[Any], T], cancelled: threading.Event | None = None) -> T:
        """`action(filesystem)`, tried again after a failure that may pass."""
        cancelled = cancelled or threading.Event()
        for attempt, pause in enumerate([*RETRY_PAUSES, None], 1):
            try:
                return action(self.filesystem())
            except (ImportError, FileChanged):
                raise
            except Exception as error:
                kind = next((kind for kind in _PERMANENT[:3] if isinstance(error, kind)), OSError)
                problem = self._redacted(f"{type(error).__name__}: {error}")
                if _is_permanent(error) or pause is None:
                    tries = f" in {attempt} attempts" if attempt > 1 else ""
                    break
            if cancelled.wait(pause * _jitter.uniform(0.5, 1.0)):
                tries = ""
                break
        # Outside the handler, since the first error's text and traceback may hold secrets.
        raise kind(f"Cannot read {name}{tries}: {problem}")

    def read(
        self, path: str, name: str, size: int, start: int, stop: int, cancelled: threading.Event | None
    ) -> bytes:
        def attempt(filesystem: Any) -> bytes:
            # Only the blocking twin that fsspec makes of a coroutine takes a time-out.
            limit = {"timeout": REQUEST_SECONDS} if "cat_file" in vars(filesystem) else {}
            try:
                # One byte past the end shows a file that has grown.
                data: bytes = filesystem.cat_file(path, start=start, end=stop + (stop == size), **limit)
            except OSError as error:
                if error.errno == 22:  # how s3fs refuses a range past the end
                    check_size(filesystem)
                raise
            if len(data) == stop - start:
                return data
            check_size(filesystem)
            if len(data) != size:
                raise OSError(f"the reply had {len(data):,} of {stop - start:,} bytes")
            if size > _MOST_UNRANGED_BYTES:
                raise NotImplementedError("the server does not support range requests")
            return data[start:stop]

        def check_size(filesystem: Any) -> None:
            filesystem.invalidate_cache()
            if (present := filesystem.size(path)) != size:
                raise changed(name, size, present)

        if cancelled:
            return self.call(name, attempt, cancelled)
        # Nobody else bounds this wait.
        stopped = threading.Event()
        try:
            return Job(lambda: self.call(name, attempt, stopped)).result(name)
        finally:
            stopped.set()

    def _redacted(self, text: str) -> str:
        passwords = re.findall(r"://[^/:@]*:([^/]+)@", self._url)
        for secret in sorted([*_strings_in(self._options), *passwords], key=len, reverse=True):
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return without_secrets(text)


def version_of(info: Mapping[str, Any]) -> str:
    """What changes when a listed file is rewritten. If the filesystem does not say, it is always new."""
    names = (
        "ETag",
        "etag",
        "generation",
        "blob_id",
        "mtime",
        "LastModified",
        "last_modified",
        "Last-Modified",
    )
    return next((str(info[name]) for name in names if info.get(name)), None) or uuid.uuid4().hex


def _is_permanent(error: BaseException) -> bool:
    # fsspec's HTTP filesystem calls any failure of a HEAD request a missing file.
    cause = error.__cause__
    status = getattr(error, "status", None) or getattr(cause, "status", None)
    if isinstance(status, int) and status >= 400:
        return status < 500 and status not in (408, 429)
    if isinstance(error, FileNotFoundError) and isinstance(cause, (ConnectionError, TimeoutError)):
        return False
    return isinstance(error, (*_PERMANENT, TypeError, ValueError)) or "Credentials" in type(error).__name__


def _strings_in(value: object, name: str = "") -> Iterator[str]:
    if isinstance(value, str) and name not in ("endpoint_url", "region_name", "host"):
        yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _strings_in(item, str(key))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _strings_in(item)
