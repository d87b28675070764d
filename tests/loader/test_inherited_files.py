"""Files that the trainer has open when its workers are forked."""

import contextlib
import fcntl
import io
import multiprocessing
import os
import sys
import tarfile
import tempfile
import zipfile
from unittest import mock

import pytest
from loader_datasets import Calls, identity
from torch.utils.data import IterableDataset, get_worker_info

import stoker
from stoker.engine.process import inherited_files
from support import faults

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

COUNT, SIZE = 8, 20_000  # larger than a reader's buffer
RECORDS = [bytes([index]) * SIZE for index in range(COUNT)]
DATA = b"".join(RECORDS)


def load(read, count=COUNT, workers=2, **options):
    options |= {"num_workers": workers, "collate_fn": identity, "multiprocessing_context": "fork"}
    return stoker.DataLoader(Calls(read, count), None, timeout=60, **options)


def offset(file):
    return os.lseek(file.fileno(), 0, os.SEEK_CUR)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


@contextlib.contextmanager
def opened(path, how):
    with tempfile.TemporaryFile() if how == "temporary" else open(path, how.removesuffix(" deleted")) as file:
        if how in ("temporary", "w+b"):
            file.write(DATA[:-10])
            file.write(DATA[-10:])  # this stays in the buffer
        if how.endswith("deleted"):
            path.unlink()
        yield file


@pytest.mark.parametrize("how", ["rb", "r+b", "a+b", "w+b", "rb deleted", "temporary"])
def test_one_workers_seek_does_not_move_anothers_read(path, how):
    both = multiprocessing.Barrier(2)

    def read(index):
        file.seek(index * SIZE)
        both.wait(60)
        return file.read(SIZE)

    with opened(path, how) as file:
        loader = load(read)
        assert [*loader, *loader] == RECORDS * 2
        file.seek(0)
        assert file.read() == DATA


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_is_read_by_the_trainer_and_its_workers_at_once(path, kind):
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for index, record in enumerate(RECORDS):
                archive.writestr(str(index), record)
    else:
        with tarfile.open(path, "w") as archive:
            for index, record in enumerate(RECORDS):
                member = tarfile.TarInfo(str(index))
                member.size = SIZE
                archive.addfile(member, io.BytesIO(record))
    both = multiprocessing.Barrier(2)

    def read(index):
        with archive.open(str(index)) if kind == "zip" else archive.extractfile(str(index)) as member:
            head = member.read(1)
            if get_worker_info():
                both.wait(60)
            return head + member.read()

    with zipfile.ZipFile(path) if kind == "zip" else tarfile.open(path) as archive:
        assert [(record, read(0)) for record in load(read)] == [(record, RECORDS[0]) for record in RECORDS]


class Lines(IterableDataset):
    def __init__(self, file, fault):
        self.file, self.fault = file, fault

    def __iter__(self):
        worker = get_worker_info()
        for number, line in enumerate(self.file):
            if number % worker.num_workers == worker.id:
                self.fault.reach("fetch", number)
                yield int(line)


def test_workers_and_replacements_start_where_the_trainer_was_at_the_fork(tmp_path):
    (tmp_path / "lines").write_text("header\n" + "".join(f"{n:0999}\n" for n in range(100)))
    with open(tmp_path / "lines") as file:
        file.readline()
        dataset = Lines(file, faults.Fault(tmp_path, "sigkill", index=61))
        options = {"prefetch_factor": 1, "multiprocessing_context": "fork"}
        with stoker.DataLoader(dataset, None, num_workers=2, **options) as loader:
            batches = iter(loader)
            assert [int(line) for line in file] == list(range(100))
            assert list(batches) == list(range(100))
            assert loader.stats().restarts == 1


def test_the_offset_is_the_one_at_the_fork_although_the_trainer_moves_on_first(path):
    moved = multiprocessing.Event()
    with open(path, "rb") as file, pytest.MonkeyPatch.context() as patches:
        reopen = inherited_files._reopen
        patches.setattr(inherited_files, "_reopen", lambda file: moved.wait(60) and reopen(file))
        file.read(1)
        batches = iter(load(lambda _: file.read(), 1, workers=1))
        file.read()
        moved.set()
        assert list(batches) == [DATA[1:]]


@pytest.mark.fork
def test_a_pipelines_processes_have_their_own_offsets(path):
    def read(index):
        file.seek(index * SIZE)
        return file.read(SIZE)

    with open(path, "rb") as file:
        pipeline = stoker.Pipeline(range(COUNT)).map(read, num_workers=2, executor="process")
        assert (list(pipeline), offset(file)) == (RECORDS, 0)


@pytest.mark.parametrize("header", ["", "header\n"])
@pytest.mark.parametrize("mode", ["w", "a", "w+", "a+"])
def test_a_log_keeps_the_lines_of_all_processes(tmp_path, mode, header):
    fault = faults.Fault(tmp_path, "sigkill", index=5)

    def note(index):
        fault.reach("fetch", index)
        print(f"worker {index}", file=log, flush=True)
        return index

    with open(tmp_path / "log", mode) as log:
        print(header, end="", file=log, flush=True)
        for index in load(note, prefetch_factor=1):
            print(f"trainer {index}", file=log, flush=True)
    lines = {f"{who} {index}" for who in ("worker", "trainer") for index in range(COUNT)}
    assert set((tmp_path / "log").read_text().splitlines()) == {*header.split(), *lines}


def test_captured_output_keeps_the_lines_of_all_workers(capfd):
    def say(index):
        os.write(2, b"%d\n" % index)
        sys.stdout.write(f"{index}\n")
        sys.stdout.flush()

    print("-")
    list(load(say))
    out, err = capfd.readouterr()
    assert sorted(out.split()) == ["-", *sorted(err.split())] == ["-", *map(str, range(COUNT))]


def test_workers_write_where_they_seek():
    def fill(index):
        file.seek(index * SIZE)
        file.write(RECORDS[index])
        file.flush()

    with tempfile.TemporaryFile() as file:
        file.write(bytes(len(DATA)))
        list(load(fill))
        assert os.pread(file.fileno(), 2 * len(DATA), 0) == DATA


@pytest.mark.parametrize("inheritable", [False, True])
def test_a_descriptor_keeps_its_flags(path, inheritable):
    def flags(_):
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_NOFOLLOW, os.get_inheritable(descriptor)

    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        os.set_inheritable(descriptor, inheritable)
        assert list(load(lambda index: os.read(descriptor, 1) and flags(index), 1)) == [flags(0)]
        assert os.lseek(descriptor, 0, os.SEEK_CUR) == 0
    finally:
        os.close(descriptor)


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_the_trainer_keeps_its_locks(path, lock):
    def is_locked(_):
        with open(path, "r+b") as other, contextlib.suppress(BlockingIOError, PermissionError):
            lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        return True

    with open(path, "r+b") as file:
        lock(file, fcntl.LOCK_EX)
        loader = load(is_locked, 2)
        assert [*loader, *loader] == [True] * 4


def test_one_search_finds_the_objects_of_all_temporary_files(monkeypatch):
    search = mock.Mock(wraps=inherited_files._search)
    monkeypatch.setattr(inherited_files, "_search", search)
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(tempfile.TemporaryFile())
        loader = load(identity)
        assert [*loader, *loader] == [*range(COUNT)] * 2
    assert search.call_count == 1


def test_each_of_many_descriptors_gets_its_own_offset(path):
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(path, "rb", 0)) for _ in range(500)]
        for number, file in enumerate(files):
            file.seek(number)
        found = list(load(lambda _: [file.seek(1, os.SEEK_CUR) - 1 for file in files], 2))
        assert found == [list(map(offset, files))] * 2
