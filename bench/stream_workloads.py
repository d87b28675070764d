"""The shards of the `streams` suite, written once, and the user's functions that every loader gets."""

from __future__ import annotations

import functools
import io
import json
import os
import random
import shutil
import tarfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

import stoker
from bench.workloads import CACHE, photo_files

FOLDER = CACHE / "streams"
LENGTH = 4096
PAD, END = 0, 1
VOCABULARY = 32_000
BATCH_SIZES = {"parquet": 8, "text": 8, "tar": 64}
SUFFIXES = {"parquet": "parquet", "text": "jsonl", "tar": "tar"}


@dataclass(frozen=True)
class Corpus:
    """A folder of shards. `size` is each one's tokens, bytes of text or photographs."""

    kind: str
    files: int
    size: int
    distinct: int | None = None  # the other files are hard links to this many, which saves time and disk

    @property
    def folder(self) -> Path:
        return FOLDER / f"{self.kind}-{self.files}-{self.size}-{self.distinct or self.files}"

    @property
    def paths(self) -> list[str]:
        return [str(self.folder / f"{number:05}.{SUFFIXES[self.kind]}") for number in range(self.files)]

    def shrunk(self, factor: int) -> Corpus:
        return replace(self, size=self.size // factor)

    def totals(self) -> dict[str, int]:
        """The `count` of tokens or photographs, and the `sum` of their ids or labels."""
        return json.loads(self.folder.with_suffix(".json").read_text())

    def is_written(self) -> bool:
        return self.folder.with_suffix(".json").exists() and all(map(os.path.exists, self.paths))

    def write(self) -> None:
        self.folder.with_suffix(".json").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        write_shard = {"parquet": write_parquet, "text": write_text, "tar": write_tar}[self.kind]
        paths, distinct, written, totals = self.paths, self.distinct or self.files, [], Counter()
        for number, path in enumerate(paths):
            if number < distinct:
                written.append(write_shard(path, self.size, np.random.default_rng(number)))
            else:
                os.link(paths[number % distinct], path)
            totals.update(written[number % distinct])
        self.folder.with_suffix(".json").write_text(json.dumps(totals))


def document_bounds(total: int, typical: int, rng: np.random.Generator) -> np.ndarray:
    """Log-normal lengths, as those of web pages are."""
    ends = (rng.lognormal(np.log(typical), 1.0, total // typical + 8).astype(np.int64) + 8).cumsum()
    return np.concatenate([[0], ends[ends < total], [total]])


def zipf(count: int, choices: int, rng: np.random.Generator) -> np.ndarray:
    """Ranks from 2, each about as likely as its inverse, as words are."""
    return (2 * (choices / 2) ** rng.random(count)).astype(np.int32)


def write_parquet(path: str, tokens: int, rng: np.random.Generator) -> dict[str, int]:
    """Row groups of 1,000 documents, as Hugging Face's tools write them. Each document ends with `END`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    bounds, ids = document_bounds(tokens, 400, rng), zipf(tokens, VOCABULARY, rng)
    ids[bounds[1:] - 1] = END
    documents = pa.ListArray.from_arrays(bounds.astype(np.int32), ids)
    pq.write_table(pa.table({"input_ids": documents}), path, row_group_size=1000)
    return {"count": tokens, "sum": int(ids.sum(dtype=np.int64))}


@functools.cache
def words() -> np.ndarray:
    draw = random.Random(0)
    syllables = [first + vowel for first in [*"bdfghklmnprstvwz", "st", "th", ""] for vowel in "aeiou"]
    made = ["".join(draw.choices(syllables, k=draw.randint(1, 4))) for _ in range(200_000)]
    return np.array([word + draw.choice([""] * 10 + [",", "."]) for word in made], object)


def made_up_texts(size: int, rng: np.random.Generator) -> list[str]:
    """About `size` bytes."""
    chosen = words()[zipf(size // 6, len(words()), rng)]
    return [" ".join(part) for part in np.split(chosen, document_bounds(len(chosen), 300, rng)[1:-1])]


@functools.cache
def tokenizer():
    """Byte-level BPE, of GPT-2's kind, trained on the made-up words."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    path = FOLDER / "tokenizer.json"
    if not path.exists():
        trained = Tokenizer(models.BPE())
        trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(
            vocab_size=VOCABULARY, special_tokens=["<pad>", "<end>"], show_progress=False
        )
        trained.train_from_iterator(made_up_texts(8_000_000, np.random.default_rng(2**32)), trainer)
        trained.save(str(path))
    return Tokenizer.from_file(str(path))


def encode(texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer().encode_batch_fast(texts)]


def write_text(path: str, size: int, rng: np.random.Generator) -> dict[str, int]:
    texts = made_up_texts(size, rng)
    lines = (json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(texts))
    Path(path).write_text("".join(lines))
    documents = [[*ids, END] for ids in encode(texts)]
    return {"count": sum(map(len, documents)), "sum": sum(map(sum, documents))}


def write_tar(path: str, photos: int, rng: np.random.Generator) -> dict[str, int]:
    files, labels = photo_files(), rng.integers(1, 1000, photos).tolist()
    with tarfile.open(path, "w") as shard:
        for number, label in enumerate(labels):
            members = {"cls": b"%d" % label, "jpg": files[number % len(files)].read_bytes()}
            for extension, data in members.items():
                member = tarfile.TarInfo(f"{Path(path).stem}-{number:05}.{extension}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    return {"count": photos, "sum": sum(labels)}


def pack_tokens(records: list[dict]):
    return stoker.pack([record["input_ids"] for record in records], LENGTH, pad=PAD)


def tokenize(records: list[dict]):
    """In calls of 32 texts, the size at which the tokenizer alone is fastest."""
    texts = [record["text"] for record in records]
    ids = [each for first in range(0, len(texts), 32) for each in encode(texts[first : first + 32])]
    return stoker.pack(ids, LENGTH, separator=END, pad=PAD)


def augment(record: dict) -> tuple[torch.Tensor, int]:
    """The work of `bench.workloads.Photos`."""
    from PIL import Image

    photo = Image.open(io.BytesIO(record["jpg"])).convert("RGB")
    x, y = random.randint(0, 200), random.randint(0, 75)
    photo = photo.crop((x, y, x + 300, y + 300)).resize((224, 224), Image.BILINEAR)
    pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1).contiguous()
    if random.random() < 0.5:
        pixels = pixels.flip(2)
    return pixels.float().div_(255), int(record["cls"])
