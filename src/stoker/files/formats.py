"""What a file's name says of its format and compression."""

from __future__ import annotations

import re
from collections.abc import Iterable

FORMATS = ("parquet", "jsonl", "text", "tar")
PLAIN, GZIP, ZSTD = range(3)

_COMPRESSIONS = {"gz": GZIP, "gzip": GZIP, "tgz": GZIP, "zst": ZSTD, "zstd": ZSTD, "tzst": ZSTD}
_OTHER_COMPRESSIONS = (".7z", ".br", ".bz2", ".lz4", ".lzma", ".xz", ".zip")
_EXTENSIONS = {
    **dict.fromkeys(["parquet", "parq", "pq"], "parquet"),
    **dict.fromkeys(["jsonl", "json", "ndjson", "jsonlines"], "jsonl"),
    **dict.fromkeys(["txt", "text"], "text"),
    **dict.fromkeys(["tar", "tgz", "tzst"], "tar"),
}
_NOTES = re.compile(r"(readme|licen[cs]e|(md5|sha\d+)sums)(\.txt)?|.*\.(md|crc|md5|sha256|idx|index)", re.I)


def compression_of(name: str) -> int:
    return _COMPRESSIONS.get(name.rpartition(".")[2].lower(), PLAIN)


def format_of(name: str) -> str | None:
    stem, _, extension = name.lower().rpartition(".")
    if extension in _COMPRESSIONS and extension not in _EXTENSIONS:
        extension = stem.rpartition(".")[2]
    return _EXTENSIONS.get(extension)


def checked_format(format: object) -> str | None:
    if format is None:
        return None
    if not isinstance(format, str) or format.lower() not in _EXTENSIONS:
        raise ValueError(f"format must be None or one of {', '.join(map(repr, FORMATS))}, got {format!r:.80}")
    return _EXTENSIONS[format.lower()]


def shards_among(names: Iterable[str], format: str | None) -> set[str]:
    """The files of a folder, less those that only describe the shards. What may be data is kept."""
    found = {name: format_of(name) for name in names}
    is_note = {name: bool(_NOTES.fullmatch(name.rpartition("/")[2])) for name in found}
    kinds = {kind for name, kind in found.items() if not is_note[name]}
    if format in kinds and format:
        return {name for name, kind in found.items() if kind in (format, None) and not is_note[name]}
    if format and kinds <= {None}:
        # Nothing says which are shards, so Markdown may be the text that is wanted.
        return {name for name in found if not is_note[name] or (format == "text" and name.endswith(".md"))}
    has_sidecars = bool(kinds & {"parquet", "tar"})
    return {
        name for name in found if not (is_note[name] or (has_sidecars and name.lower().endswith(".json")))
    }


def common_format(names: Iterable[str], format: str | None) -> str:
    examples: dict[str, str] = {}
    for name in names:
        if name.lower().endswith(_OTHER_COMPRESSIONS):
            raise ValueError(f"{name} has a compression that Files cannot read. Use gzip, zstd or none.")
        kind = format or format_of(name)
        if kind is None:
            raise ValueError(
                f"Cannot tell the format of {name} from its name. Give format= as one of "
                f"{', '.join(map(repr, FORMATS))}, or use a pattern that leaves this file out."
            )
        examples.setdefault(kind, name)
    if len(examples) > 1:
        listed = " and ".join(f"{name} is {kind}" for kind, name in examples.items())
        raise ValueError(f"The files must have one format, but {listed}. Use a pattern that picks one.")
    return next(iter(examples))
