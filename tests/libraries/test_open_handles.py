"""LMDB, HDF5 and video files: opened before the fork, or by a `LazyDataset`."""

import os

import av
import h5py
import lmdb
import numpy as np
import pytest
import torch

import stoker
from support import faults
from support.torch_oracle import assert_same, same_as_torch

COUNT = 24


def picture(index):
    return np.random.default_rng(index).integers(0, 256, (96, 96, 3), dtype=np.uint8)


class Pictures:
    def __init__(self, path, fault=None):
        self.fault, self.dataset = fault, self  # a cycle, so that dropping it closes nothing
        self.open(str(path))
        with open(f"{path}.opened", "a") as log:
            print(os.getpid(), file=log)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if self.fault:
            self.fault.reach("fetch", index)
        return torch.from_numpy(self.read(index).copy()) + torch.rand(())


class Lmdb(Pictures):
    @staticmethod
    def write(path):
        with lmdb.open(path) as database, database.begin(write=True) as transaction:
            for index in range(COUNT):
                transaction.put(b"%d" % index, picture(index).tobytes())

    def open(self, path):
        self.handle = lmdb.open(path, readonly=True)

    def read(self, index):
        with self.handle.begin() as transaction:
            return np.frombuffer(transaction.get(b"%d" % index), np.uint8).reshape(96, 96, 3)


class Hdf5(Pictures):
    @staticmethod
    def write(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=list(map(picture, range(COUNT))), compression="gzip")

    def open(self, path):
        self.handle = h5py.File(path)

    def read(self, index):
        return self.handle["x"][index]


class Video(Pictures):
    @staticmethod
    def write(path):
        with av.open(path, "w", format="nut") as file:
            stream = file.add_stream("png", rate=1, width=96, height=96, pix_fmt="rgb24")
            for index in range(COUNT):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(picture(index))))
            file.mux(stream.encode())

    def open(self, path):
        self.handle = av.open(path)

    def read(self, index):
        self.handle.seek(index * av.time_base)
        return next(frame for frame in self.handle.decode() if frame.time >= index).to_ndarray()


class InMemory(Pictures):
    def __init__(self):
        self.fault = None

    read = staticmethod(picture)


def written(kind, folder):
    kind.write(str(folder / "data"))
    return folder / "data"


def epochs(loader_class, dataset, **options):
    loader = loader_class(dataset, 4, shuffle=True, **options)
    return [*loader, *loader]


@pytest.mark.parametrize("how", ["opened", "lazy", "lazy with a length", "lazy and read"])
@pytest.mark.parametrize("kind", [Lmdb, Hdf5, Video])
def test_batches_are_torchs_although_a_worker_is_killed(tmp_path, kind, how):
    path, fault = written(kind, tmp_path), faults.Fault(tmp_path, "sigkill", index=5)
    length = COUNT if "length" in how else None
    dataset = kind(path, fault) if how == "opened" else stoker.LazyDataset(kind, (path, fault), length=length)
    if "read" in how:
        dataset[0]

    def run(loader_class):
        return epochs(
            loader_class, dataset if loader_class is stoker.DataLoader else InMemory(), num_workers=2
        )

    same_as_torch(run)
    assert fault.strikes == 1
    assert np.array_equal(dataset[3].floor(), picture(3))
    openers = (tmp_path / "data.opened").read_text().split()
    assert len(openers) == len(set(openers)) == (1 if how == "opened" else 6)


@pytest.mark.parametrize("kind", [Lmdb, Hdf5, Video])
def test_a_resume_in_a_later_epoch_is_exact(tmp_path, kind):
    dataset = stoker.LazyDataset(kind, (written(kind, tmp_path),))
    first, resumed = (stoker.DataLoader(dataset, 4, shuffle=True, num_workers=2) for _ in range(2))
    list(first)
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert_same(list(resumed), list(batches))


@pytest.mark.parametrize("length", [None, COUNT])
@pytest.mark.parametrize("kind", [Lmdb, Hdf5])
def test_threads_share_one_handle(tmp_path, kind, length):
    dataset = stoker.LazyDataset(kind, (written(kind, tmp_path),), length=length)
    with stoker.DataLoader(dataset, 4, num_workers=3, executor="thread") as loader:
        found = torch.cat([*loader, *loader])
    assert np.allclose(found, list(map(picture, range(COUNT))) * 2, atol=1)
    assert (tmp_path / "data.opened").read_text().split() == [str(os.getpid())]


def test_two_lazy_datasets_over_one_lmdb(tmp_path):
    path = written(Lmdb, tmp_path)
    loaders = [stoker.DataLoader(stoker.LazyDataset(Lmdb, (path,)), 4, num_workers=1) for _ in range(2)]
    assert [len(loader) for loader in loaders] == [len(list(loader)) for loader in loaders] == [6, 6]


def test_workers_open_an_lmdb_that_the_trainer_is_reading_and_leave_its_transaction(tmp_path):
    path = written(Lmdb, tmp_path)
    with lmdb.open(str(path)) as database, database.begin():
        readers = database.readers()
        dataset = stoker.LazyDataset(Lmdb, (path,), length=COUNT)
        assert len(list(stoker.DataLoader(dataset, 4, num_workers=2))) == 6
        assert readers in database.readers()


def test_lmdb_still_refuses_a_second_open_in_a_worker(tmp_path):
    path = written(Lmdb, tmp_path)
    dataset = stoker.LazyDataset(lambda: [Lmdb(path), Lmdb(path)], length=1)
    with pytest.raises(lmdb.Error, match="already open"):
        list(stoker.DataLoader(dataset, num_workers=1))
