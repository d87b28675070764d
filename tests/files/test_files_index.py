"""Uncompressed tar and line files as a map-style dataset."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from shards import write, write_corpus

import stoker
from stoker.files import index


def items(files):
    return [files[number] for number in range(len(files))]


def cached(cache_folder):
    return [path for path in cache_folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("kind", ["jsonl", "txt", "tar"])
def test_items_are_the_records(tmp_path, kind):
    expected = write_corpus(tmp_path, kind, (0, 40, 0, 0, 1, 25, 0))
    files = stoker.Files(tmp_path)
    assert items(files) == items(pickle.loads(pickle.dumps(files))) == expected
    assert files[-1] == files[torch.tensor(65)] == expected[-1]
    for number in 66, -67:
        with pytest.raises(IndexError):
            files[number]


@pytest.mark.parametrize("loader", [stoker.DataLoader, torch.utils.data.DataLoader], ids=["stoker", "torch"])
def test_a_loader_shuffles_them(tmp_path, loader):
    expected = [record["__key__"] for record in write_corpus(tmp_path, "tar")]
    batches = loader(stoker.Files(tmp_path), batch_size=8, shuffle=True, num_workers=2)
    keys = [key for batch in batches for key in batch["__key__"]]
    assert keys != expected
    assert sorted(keys) == sorted(expected)


def test_a_bad_line_is_one_bad_item(tmp_path):
    files = stoker.Files(write(tmp_path / "a.jsonl", b"1\n\n{\n3\n"))
    with pytest.raises(ValueError, match="a.jsonl, line 3"):
        files[1]
    assert [int(batch) for batch in stoker.DataLoader(files, on_error="skip")] == [1, 3]


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "tgz"])
def test_other_files_point_to_a_stream(tmp_path, kind):
    write_corpus(tmp_path, kind)
    files = stoker.Files(tmp_path)
    assert files
    for use in len, lambda files: files[0]:
        with pytest.raises(TypeError, match="stoker.Stream"):
            use(files)


def test_it_is_built_once_and_not_pickled(tmp_path, cache_folder, monkeypatch):
    files = stoker.Files(write(tmp_path / "a.txt", b"line\n" * 1_000_000))
    assert not cached(cache_folder)
    assert len(files) == 1_000_000
    assert len(pickle.dumps(files)) < 5000
    monkeypatch.setattr(index, "_build", None)
    assert stoker.Files(tmp_path)[999_999] == {"text": "line"}
    assert os.listdir(tmp_path) == ["a.txt"]


def test_a_rewrite_that_keeps_size_time_and_ends_is_noticed(tmp_path, cache_folder):
    path, ends = tmp_path / "a.txt", b"x" * 10_000
    for count in range(4):
        write(path, ends + (b"\n" * count).ljust(3, b"y") + ends)
        os.utime(path, (0, 0))
        assert len(stoker.Files(path)) == count + 1
    assert len(cached(cache_folder)) == 1


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-8], lambda data: data[:-8] + bytes(8)]
)
def test_a_damaged_index_is_built_again(tmp_path, cache_folder, damage):
    expected = write_corpus(tmp_path, "jsonl")
    len(stoker.Files(tmp_path))
    (path,) = cached(cache_folder)
    path.write_bytes(damage(path.read_bytes()))
    assert items(stoker.Files(tmp_path)) == expected


def test_an_unwritable_cache_folder(tmp_path, cache_folder, monkeypatch):
    expected = write_corpus(tmp_path, "tar")
    monkeypatch.setenv("XDG_CACHE_HOME", str(write(cache_folder / "file", b"")))
    files = stoker.Files(tmp_path)
    assert items(files) == expected
    monkeypatch.setattr(index, "_build", None)
    assert items(pickle.loads(pickle.dumps(files))) == expected


def test_concurrent_builders(tmp_path, cache_folder):
    expected = write_corpus(tmp_path, "tar")
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: items(stoker.Files(tmp_path)), range(6))) == [expected] * 6
    assert len(cached(cache_folder)) == 1
