"""Which files a path names, and when two corpora are the same."""

import os
import pickle
import shutil
import subprocess
import sys
import time

import fsspec
import pytest
from shards import records_of, write, write_corpus

import stoker
from stoker.files import errors


def texts(paths, *args, **options):
    return [record["text"] for record in stoker.Files(paths, *args, **options)]


@pytest.fixture(params=["local", "memory"])
def place(request, tmp_path):
    """Writes text files that hold their own names, and returns their root."""
    root = str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"

    def make(*names):
        for name in names:
            with fsspec.open(f"{root}/{name}", "w") as file:
                file.write(name)
        return root

    yield make
    fsspec.filesystem("memory").store.clear()


def test_globs_and_folders_are_sorted_and_leave_out_hidden_names(place):
    shards = ["B.TXT", "a.txt", "b/c.txt", "b/d/e.txt"]
    hidden = ["_SUCCESS", ".a.txt", "._a.txt", "_temporary/0/f.txt", "__MACOSX/a.txt", "b/.git/g.txt"]
    root = place(*[f"_data/{name}" for name in [*reversed(shards), *hidden]]) + "/_data"
    assert texts(root) == texts(root + "/") == texts(root + "/**") == [f"_data/{name}" for name in shards]
    assert texts(root + "/**/*.txt") == [f"_data/{name}" for name in shards[1:]]
    assert texts(root + "/*") == ["_data/B.TXT", "_data/a.txt"]
    assert texts(root + "/*/*.txt") == texts(root + "/[b]/?.txt") == ["_data/b/c.txt"]
    assert texts(root + "/_temp*/*/*") == ["_data/_temporary/0/f.txt"]
    assert texts(root + "/.a.txt") == ["_data/.a.txt"]


def test_lists_and_braces_keep_their_order(place):
    root = place("08.txt", "09.txt", "10.txt", "x/1.txt", "y/1.txt")
    assert texts(root + "/{08..10}.txt") == ["08.txt", "09.txt", "10.txt"]
    assert texts(root + "/{y,x}/*.txt") == ["y/1.txt", "x/1.txt"]
    assert texts([root + "/10.txt", root + "/x", root + "/0*"]) == ["10.txt", "x/1.txt", "08.txt", "09.txt"]


@pytest.mark.parametrize("pattern", ["*.jsonl", "missing.txt", "{1..3}.txt", "only_hidden", "missing/*"])
def test_what_matches_nothing_is_an_error_at_once(place, pattern):
    root = place("1.txt", "2.txt", "only_hidden/_SUCCESS")
    with pytest.raises(FileNotFoundError) as caught:
        stoker.Files([f"{root}/1.txt", f"{root}/{pattern}"])
    assert pattern.replace("{1..3}", "3") in str(caught.value)


def test_a_folder_may_hold_notes_but_nothing_that_could_be_lost_data(place):
    root = place("a.txt", "README.md", "LICENSE", "a.txt.crc")
    assert texts(root) == ["a.txt"]
    place("b")
    with pytest.raises(ValueError, match="Cannot tell the format of .*/b "):
        stoker.Files(root)
    place("c.jsonl")
    assert texts(root, "text") == ["a.txt", "b"]
    with pytest.raises(ValueError, match="a.txt is text and .*c.jsonl is jsonl"):
        stoker.Files(root + "/?.{txt,jsonl}")
    place("d.txt.bz2")
    with pytest.raises(ValueError, match="d.txt.bz2 has a compression"):
        stoker.Files(root, "text")


def test_odd_local_paths(tmp_path, monkeypatch):
    folder = tmp_path / "data [v1] {a,b} é"
    for name in "a[0].txt", "b.txt":
        write(folder / name, name.encode())
    (folder / "loop").symlink_to(folder)
    assert (
        texts(folder)
        == texts(sorted(folder.glob("*.txt")))
        == texts(f"file://{folder}")
        == ["a[0].txt", "b.txt"]
    )
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    relative = [stoker.Files(pattern) for pattern in ("b*", "b.txt", "~/b.txt")]
    monkeypatch.chdir("/")
    assert [list(files) for files in relative] == [[{"text": "b.txt"}]] * 3
    (folder / "c.txt").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match="c.txt"):
        stoker.Files(folder)
    os.mkfifo(tmp_path / "pipe.txt")
    with pytest.raises(ValueError, match="not a regular file"):
        stoker.Files(tmp_path / "pipe.txt")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"paths": []}, ValueError, "empty"),
        ({"paths": ""}, ValueError, "empty"),
        ({"paths": None}, TypeError, "paths"),
        ({"paths": [1]}, TypeError, "paths"),
        ({"paths": "{0..99999999999}.txt"}, ValueError, "more than"),
        ({"paths": "nowhere://a/b.txt"}, ValueError, "nowhere"),
        ({"format": "csv"}, ValueError, "'parquet', 'jsonl'"),
        ({"columns": "text"}, TypeError, "list of names"),
        ({"columns": []}, ValueError, "at least one"),
        ({"columns": ["text"]}, ValueError, "for Parquet"),
        ({"storage_options": "key"}, TypeError, "storage_options"),
    ],
)
def test_bad_arguments(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        stoker.Files(**{"paths": write(tmp_path / "a.txt", b"a"), **arguments})


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"stoker\[streams\]"):
        stoker.Files(tmp_path)


def test_only_parquet_imports_pyarrow(tmp_path):
    write_corpus(tmp_path / "lines", "jsonl.zst")
    write_corpus(tmp_path / "tables", "parquet")
    script = """
import sys, stoker
for folder, unwanted in ("lines", {"pyarrow", "fsspec", "torch"}), ("tables", {"pandas", "torch"}):
    assert list(stoker.Files(folder)) and not unwanted & set(sys.modules), unwanted & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_copy_is_the_same_corpus_and_a_change_is_not(tmp_path):
    def identity(paths, *args):
        return stoker.Files(paths, *args).source.identity()

    write_corpus(tmp_path / "a", "jsonl")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "elsewhere" / "b", copy_function=shutil.copy)
    first = identity(tmp_path / "a")
    assert first == identity(copy) == identity(f"{copy}/*") == identity(f"{copy}/part-{{000..003}}.jsonl")
    assert first != identity(copy, "text")
    assert first != identity(sorted(copy.iterdir(), reverse=True))
    shard = copy / "part-003.jsonl"
    shard.write_bytes(shard.read_bytes().replace(b'"n": 1,', b'"n": 2,'))
    assert first != identity(copy)


@pytest.mark.parametrize("kind", ["jsonl", "txt.gz", "tar", "parquet"])
def test_a_file_that_changes_after_the_listing_is_an_error(tmp_path, kind):
    write_corpus(tmp_path, kind)
    files = stoker.Files(tmp_path)
    with open(tmp_path / f"part-003.{kind}", "ab") as file:
        file.write(b"\n")
    with pytest.raises(OSError, match=f"part-003.{kind} has changed"):
        records_of(files, on_bad=lambda place, error: None)


def test_many_files_are_quick_and_compact(tmp_path):
    first = write(tmp_path / "00000.parquet", b"not read")
    for number in range(1, 10_000):
        os.link(first, tmp_path / f"{number:05}.parquet")
    start = time.process_time()
    source = stoker.Files(tmp_path).source
    assert source.identity()["files"] == len(source.spans(1 << 20, 4096).file) == 10_000
    assert time.process_time() - start < 1
    assert len(pickle.dumps(source)) < 50 * 10_000
