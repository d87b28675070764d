"""From globs, brace ranges, folders and lists to the files that they name."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from stoker.files.background import CONCURRENT_REQUESTS, Job, concurrently
from stoker.files.file_list import Entry
from stoker.files.formats import shards_among
from stoker.files.remote import Remote, version_of, without_secrets

_MOST_EXPANDED = 2_000_000
_WORTH_A_LISTING = 256  # names in one remote folder, past which listing it beats asking for each
_URL = re.compile(r"([\w+.-]+::)*[a-zA-Z][\w+.-]+://[^/]*")
_HIDDEN = (".", "_")


def list_files(paths: object, format: str | None, options: Mapping[str, Any]) -> list[Entry]:
    """Lists and braces keep their order. Each glob and each folder is sorted."""
    parts: list[list[Entry] | _Url] = []
    remotes: dict[tuple[str, str], Remote] = {}
    for pattern in _patterns(paths):
        if match := _URL.match(pattern):
            host = match[0], pattern.partition("://")[2].partition("::")[2]
            if host not in remotes:
                remotes[host] = Remote(pattern, options)
                _open(remotes[host], pattern)
            parts.append(_Url(remotes[host], pattern))
        else:
            parts.append(_list_local(pattern, format))
    urls = [part for part in parts if isinstance(part, _Url)]
    _fill_from_listings(urls)
    listed = iter(concurrently(lambda url: url.entries(format), urls, CONCURRENT_REQUESTS))
    for remote in remotes.values():
        remote.filesystem().invalidate_cache()  # it holds a dict for each file
    return [entry for part in parts for entry in (next(listed) if isinstance(part, _Url) else part)]


def _patterns(paths: object) -> Iterator[str]:
    if isinstance(paths, (str, bytes, os.PathLike)):
        given: list[Any] = [paths]
    elif isinstance(paths, (set, frozenset)):
        given = sorted(paths, key=str)  # its own order differs between processes
    elif isinstance(paths, Iterable) and not isinstance(paths, Mapping):
        given = list(paths)
    else:
        raise TypeError(f"paths must be a path, a pattern or a list of them, got a {type(paths).__name__}")
    if not given:
        raise ValueError("paths is empty, so there is no file to read")
    for path in given:
        if not isinstance(path, (str, bytes, os.PathLike)):
            raise TypeError(f"Each of paths must be a path or a pattern, got a {type(path).__name__}")
        pattern = os.fsdecode(path).removeprefix("file://").removeprefix("local://")
        if not pattern:
            raise ValueError("A path is the empty string")
        yield from _expanded(pattern) if "{" in pattern and not os.path.exists(pattern) else [pattern]


def _expanded(pattern: str) -> Iterator[str]:
    from braceexpand import braceexpand

    shown = without_secrets(pattern)
    if any(abs(int(b) - int(a)) >= _MOST_EXPANDED for a, b in re.findall(r"\{(\d+)\.\.(\d+)\}", pattern)):
        raise ValueError(f"{shown} names more than {_MOST_EXPANDED:,} files")
    try:
        names = braceexpand(pattern, escape=False)
    except ValueError:
        raise ValueError(f"{shown} names no file, and its braces do not match") from None
    yield from islice(names, _MOST_EXPANDED)
    if next(names, None):
        raise ValueError(f"{shown} names more than {_MOST_EXPANDED:,} files")


def _split_glob(pattern: str) -> tuple[str, str]:
    """The folder before the first wildcard, with its slash, and the rest."""
    cut = pattern.rfind("/", 0, len(re.split(r"[*?\[]", pattern)[0])) + 1
    return pattern[:cut], pattern[cut:]


def _visible(names: Iterable[str], pattern: str = "") -> list[str]:
    """Sorted. A hidden name stays only where the pattern spells out its first character."""
    asked = [part for part in pattern.split("/") if part.startswith(_HIDDEN)]

    def is_hidden(part: str) -> bool:
        return part.startswith(_HIDDEN) and not any(fnmatch.fnmatchcase(part, each) for each in asked)

    return sorted(name for name in names if not any(map(is_hidden, name.split("/"))))


def _shards(names: Iterable[str], format: str | None) -> list[str]:
    return sorted(shards_among(_visible(names), format))


def _nothing(name: str) -> FileNotFoundError:
    return FileNotFoundError(f"No file matches {name} (names that start with '.' or '_' are left out)")


def _list_local(pattern: str, format: str | None) -> list[Entry]:
    pattern = os.path.expanduser(pattern)
    if os.path.isdir(pattern):
        root = _absolute(pattern)
        names = _shards(_walk(root, "", ()), format)
    elif os.path.lexists(pattern) or not glob.has_magic(pattern):
        folder, name = os.path.split(pattern)
        path = os.path.join(_absolute(folder), name)
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file")
        return [Entry(path, status.st_size)]
    else:
        root, rest = _split_glob(pattern)
        root = _absolute(root)
        names = _visible(set(glob.glob(rest, root_dir=root, recursive=True)), rest)
    root = os.path.join(root, "")
    statuses = ((root + name, os.stat(root + name)) for name in names)
    entries = [Entry(path, status.st_size) for path, status in statuses if stat.S_ISREG(status.st_mode)]
    if not entries:
        raise _nothing(pattern)
    return entries


def _absolute(folder: str) -> str:
    # After a symbolic link, ".." is not the folder that its text suggests.
    return os.path.realpath(folder) if ".." in folder.split("/") else os.path.abspath(folder)


def _walk(folder: str, prefix: str, parents: tuple[tuple[int, int], ...]) -> Iterator[str]:
    """Unlike `os.walk`, it follows links without looping, and raises for a folder that it cannot read."""
    status = os.stat(folder)
    if (here := (status.st_dev, status.st_ino)) in parents:
        return
    with os.scandir(folder) as found:
        entries = [entry for entry in found if not entry.name.startswith(_HIDDEN)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*parents, here))
        else:
            yield prefix + entry.name


def _open(remote: Remote, url: str) -> None:
    """An unknown protocol or a missing package is raised as fsspec words it, and never tried again."""
    import fsspec

    fsspec.get_filesystem_class(re.split("::|://", url)[0])
    remote.call(without_secrets(url), lambda filesystem: filesystem.invalidate_cache())


class _Url:
    """A remote file, folder or glob."""

    def __init__(self, remote: Remote, url: str) -> None:
        from fsspec.core import strip_protocol

        self.remote, self.name = remote, without_secrets(url)
        self.is_http = url.startswith(("http://", "https://"))
        # In a chain such as zip://*.txt::s3://bucket/a.zip, the first URL with a path is the pattern.
        own = next(part for part in url.split("::") if "://" in part) if not self.is_http else url
        self.scheme = own.partition("://")[0]
        self.path: str = url if self.is_http else strip_protocol(own)
        self.is_glob = glob.has_magic(url.partition("?")[0] if self.is_http else self.path)
        self.info: dict[str, Any] | None = None
        # What comes before the path in a name, such as a host that the filesystem's paths leave out.
        shown = without_secrets(own).rstrip("/")
        self._prefix = shown.removesuffix(self.path) if shown.endswith(self.path) else f"{self.scheme}://"

    def entries(self, format: str | None) -> list[Entry]:
        if self.info:
            return [self._entry(self.path, self.info)]
        found = Job(lambda: self.remote.call(self.name, lambda fs: self._find(fs, format))).result(self.name)
        if not found:
            raise _nothing(self.name)
        return [self._entry(path, info) for path, info in found]

    def _find(self, filesystem: Any, format: str | None) -> list[tuple[str, dict[str, Any]]]:
        if self.is_glob:
            root, rest = _split_glob(self.path)
            found = _files_below(root, filesystem.glob(self.path, detail=True))
            names = _visible(found, rest)
        else:
            is_folder = self.is_http and self.path.endswith("/")
            if not is_folder and (info := filesystem.info(self.path))["type"] != "directory":
                return [(self.path, info)]
            root = self.path.rstrip("/") + "/" if self.path else ""
            found = _files_below(root, filesystem.find(self.path, detail=True))
            names = _shards(found, format)
        unsized = [name for name in names if found[name].get("size") is None]
        infos = concurrently(lambda name: filesystem.info(root + name), unsized, CONCURRENT_REQUESTS)
        found.update(zip(unsized, infos, strict=True))
        return [(root + name, found[name]) for name in names]

    def _entry(self, path: str, info: Mapping[str, Any]) -> Entry:
        name = without_secrets(path) if self.is_http else self._prefix + without_secrets(path)
        if info.get("size") is None:
            raise OSError(f"Cannot read {name}: its server does not tell its size")
        return Entry(name, int(info["size"]), self.remote, path, version_of(info))


def _files_below(root: str, infos: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    # An object whose name ends in a slash is how some tools mark a folder.
    return {
        path[len(root) :]: info
        for path, info in infos.items()
        if info["type"] != "directory" and path.startswith(root) and not path.endswith("/")
    }


def _fill_from_listings(urls: list[_Url]) -> None:
    folders: dict[tuple[Remote, str], list[_Url]] = defaultdict(list)
    for url in urls:
        if not url.is_glob and not url.is_http:
            folders[url.remote, url.path.rpartition("/")[0]].append(url)

    def fill(members: list[_Url]) -> None:
        remote, folder, name = members[0].remote, members[0].path.rpartition("/")[0], members[0].name
        try:
            listed = Job(lambda: remote.call(name, lambda fs: fs.ls(folder, detail=True))).result(name)
        except (PermissionError, FileNotFoundError):
            return  # one may be allowed to read and not to list
        infos = {info["name"]: info for info in listed if info["type"] == "file"}
        for url in members:
            url.info = infos.get(url.path)

    concurrently(fill, [urls for urls in folders.values() if len(urls) >= _WORTH_A_LISTING], 8)
