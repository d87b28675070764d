"""Writers of small shards, and a reader that goes through a source as a stream does."""

import gzip
import io
import itertools
import json
import random
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stoker.files.background import no_tick
from stoker.files.errors import refuse

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

KINDS = ("jsonl", "jsonl.gz", "jsonl.zst", "txt", "txt.gz", "tar", "tgz", "tar.zst", "parquet")


def compressed(data, name):
    if str(name).lower().endswith("gz"):
        return gzip.compress(data, 1, mtime=0)
    return zstd.compress(data) if str(name).lower().endswith("zst") else data


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compressed(data, path))
    return path


def jsonl(records):
    return b"".join(json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in records)


def tar(members, format=tarfile.PAX_FORMAT):
    """Members are pairs of a name and bytes, or `TarInfo` objects with no contents."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                archive.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def members_of(records):
    return [
        (f"{r['__key__']}.{name}", value) for r in records for name, value in r.items() if name != "__key__"
    ]


def write_shard(path, count, seed=0, longest=300, row_group_size=16):
    """Returns the records, with lists for arrays."""
    rng, name = random.Random(seed), path.name.lower()
    texts = [f"{seed}-{n}-é\u2028" + rng.randbytes(rng.randrange(longest) // 2).hex() for n in range(count)]
    if ".parquet" in name:
        records = [{"text": text, "ids": list(text.encode()[::3])} for text in texts]
        schema = pa.schema({"text": pa.string(), "ids": pa.list_(pa.int32())})
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(records, schema), path, row_group_size=row_group_size)
    elif ".json" in name:
        records = [{"n": n, "text": text} for n, text in enumerate(texts)]
        write(path, jsonl(records))
    elif ".txt" in name:
        records = [{"text": text} for text in texts]
        write(path, "".join(text + "\n" for text in texts).encode())
    else:
        records = [
            {"__key__": f"{seed}-{n}", "txt": text.encode(), "cls": b"7"} for n, text in enumerate(texts)
        ]
        write(path, tar(members_of(records)))
    return records


def write_corpus(folder, kind, counts=(40, 0, 1, 25), **options):
    shards = [
        write_shard(folder / f"part-{n:03}.{kind}", count, n, **options) for n, count in enumerate(counts)
    ]
    return [record for shard in shards for record in shard]


def plain(value):
    """With lists for arrays, so that it can be compared."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def spans_of(source, chunk_bytes, wanted=4096):
    spans = source.spans(chunk_bytes, wanted)
    return [spans.at(number) for number in range(len(spans.file))]


def span_chunks(source, span, chunk_bytes, on_bad=refuse, first=0, step=1):
    reader, found = source.open(span, chunk_bytes, first, no_tick), []
    try:
        for number in itertools.count(first, step):
            if (chunk := reader.read(number)) is None:
                assert reader.is_past_end(number)
                return found
            found.append(plain(source.parse(chunk, on_bad)))
    finally:
        reader.close()


def chunks_of(files, chunk_bytes=1000, wanted=4096, on_bad=refuse):
    spans = spans_of(files.source, chunk_bytes, wanted)
    return [chunk for span in spans for chunk in span_chunks(files.source, span, chunk_bytes, on_bad)]


def records_of(files, chunk_bytes=1000, wanted=4096, on_bad=refuse):
    return [record for chunk in chunks_of(files, chunk_bytes, wanted, on_bad) for record in chunk]


def skipping(files, chunk_bytes=1000):
    """The good records, and the messages of the bad ones."""
    messages = []

    def on_bad(place, error):
        assert str(error).startswith(place)
        messages.append(str(error))

    return records_of(files, chunk_bytes, on_bad=on_bad), messages
