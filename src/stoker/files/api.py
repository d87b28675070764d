"""`stoker.Files`."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex, cast

from stoker.files.errors import require_extra
from stoker.files.file_list import FileList
from stoker.files.file_source import FileSource
from stoker.files.formats import checked_format, common_format
from stoker.files.listing import list_files

if TYPE_CHECKING:
    from stoker.files.index import Index


class Files:
    """The records of Parquet, JSON Lines, text or tar shards, read in place, locally or from any fsspec URL.

    Give it to a `Stream`, or iterate over it to get each record in order. Uncompressed tar and line files are
    also a map-style dataset, through an index that is built on first use and kept in the user's cache folder.
    The files are listed once, here. It needs the `streams` extra.

    | format | a record |
    |---|---|
    | `"parquet"` | A dict of the columns. A list of numbers is a writable numpy array. |
    | `"jsonl"` | A line's value. The file may be gzip or zstd. |
    | `"text"` | `{"text": line}`. The file may be gzip or zstd. |
    | `"tar"` | A dict of bytes by lower-case extension, with `__key__`, as WebDataset groups members. |

    Args:
        paths: A file, a folder, a glob, a brace range such as `"train-{000..127}.tar"`, or a list of these.
            Globs and folders are sorted, and leave out names that start with `.` or `_`.
        format: One of those above. By default the extensions tell.
        columns: The columns to read of Parquet files. By default, all.
        storage_options: For the fsspec filesystem, such as its keys or `endpoint_url`.

    Example:
        >>> files = stoker.Files("s3://corpus/web/*.parquet", columns=["text"])
        >>> loader = stoker.DataLoader(stoker.Stream(files, tokenize), batch_size=8, num_workers="auto")
    """

    def __init__(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        format: str | None = None,
        *,
        columns: Iterable[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        require_extra()
        format, self._columns = checked_format(format), _checked_columns(columns)
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, got a {type(storage_options).__name__}")
        entries = list_files(paths, format, storage_options or {})
        self._format = common_format((entry.name for entry in entries), format)
        if self._columns is not None and self._format != "parquet":
            raise ValueError(
                f"columns is for Parquet, and {entries[0].name} is {self._format}. "
                "Pick the fields in the Stream's process function."
            )
        self._files = FileList(entries)
        self._index: Index | None = None

    @cached_property
    def source(self) -> FileSource:
        """What a `Stream` reads."""
        return FileSource(self._files, self._format, self._columns)

    def __iter__(self) -> Iterator[Any]:
        return self.source.records()

    def __len__(self) -> int:
        return len(self._indexed())

    def __getitem__(self, index: SupportsIndex) -> Any:
        records, number = self._indexed(), operator.index(index)
        if not -len(records) <= number < len(records):
            raise IndexError(f"index {number} is out of range for {len(records):,} records")
        return records[number % len(records)]

    def __bool__(self) -> bool:
        """Without this, `if files` would ask for a length."""
        return True

    def __repr__(self) -> str:
        count = len(self._files)
        where = repr(self._files.name(0)) if count == 1 else f"{count:,} files in {self._files.root!r}"
        columns = "" if self._columns is None else f", columns={self._columns}"
        return f"Files({where}, format={self._format!r}{columns})"

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the cached index for itself."""
        return {**vars(self), "_index": None} if self._index and self._index.is_mapped else vars(self)

    def _indexed(self) -> Index:
        if self._index is None:
            if self._format == "parquet" or self._files.compressions.any():
                kind = "Parquet" if self._format == "parquet" else "Compressed"
                raise TypeError(
                    f"{kind} files have no length and no random access. Use stoker.Stream(files) as the "
                    f"dataset, in place of {self!r}."
                )
            from stoker.files.index import Index, Indexable

            self._index = Index(self._files, self._format, cast(Indexable, self.source.format))
        return self._index


def _checked_columns(columns: object) -> list[str] | None:
    if columns is None:
        return None
    names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [None]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of names, got {columns!r:.80}")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"columns must name at least one column, and none twice, got {names!r:.200}")
    return sorted(map(str, names)) if isinstance(columns, (set, frozenset)) else list(map(str, names))
