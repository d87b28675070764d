"""The constructor, attributes, length and lifetime of a loader."""

import copy
import gc
import inspect
import pickle
import warnings

import psutil
import pytest
import torch
from loader_datasets import Calls, Noisy, NoisyStream, identity, pid_of
from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler

import stoker
from support.torch_oracle import LOADERS, assert_same, same_as_torch, seed_all

TORCH_PARAMETERS = list(inspect.signature(torch.utils.data.DataLoader.__init__).parameters.values())


class SizedStream(IterableDataset):
    def __len__(self):
        return 5

    def __iter__(self):
        return iter(range(5))


def error_of(function):
    with pytest.raises((ValueError, TypeError, AssertionError, NotImplementedError)) as caught:
        function()
    return caught.type, str(caught.value)


def test_the_signature_starts_with_torchs():
    ours = list(inspect.signature(stoker.DataLoader.__init__).parameters.values())
    shared, extra = ours[: len(TORCH_PARAMETERS)], ours[len(TORCH_PARAMETERS) :]
    assert [(p.name, p.kind, p.default) for p in shared] == [
        (p.name, p.kind, p.default) for p in TORCH_PARAMETERS
    ]
    assert {p.kind for p in extra} == {inspect.Parameter.KEYWORD_ONLY}


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"num_workers": -1, "timeout": -1},
        {"timeout": -1},
        {"prefetch_factor": 2},
        {"num_workers": 1, "prefetch_factor": -1},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"num_workers": 1, "multiprocessing_context": "teleport"},
        {"num_workers": 1, "multiprocessing_context": 3},
        {"dataset": SizedStream(), "shuffle": True},
        {"dataset": SizedStream(), "sampler": [0]},
        {"dataset": SizedStream(), "batch_sampler": [[0]]},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "shuffle": True},
        {"batch_sampler": [[0]], "sampler": [0]},
        {"batch_sampler": [[0]], "drop_last": True},
        {"batch_size": None, "drop_last": True},
        {"dataset": [], "shuffle": True},
        {"batch_size": 0},
        {"batch_size": True},
        {"batch_size": 2.0},
        {"drop_last": 1},
        {"timeout": 1},
        {"num_workers": 1, "prefetch_factor": 0},
    ],
    ids=",".join,
)
@pytest.mark.filterwarnings("ignore:.*_MultiProcessingDataLoaderIter.__del__")
def test_bad_arguments_give_torchs_error_at_the_same_step(options):
    def run(loader_class):
        built = []

        def build_and_iterate():
            built.append(loader_class(**{"dataset": [1, 2], **options}))
            iter(built[0])

        return error_of(build_and_iterate), len(built)

    ((kind, message), step), ((torchs_kind, torchs_message), torchs_step) = map(run, LOADERS)
    assert (kind, step) == (torchs_kind, torchs_step)
    assert torchs_message in (message, "")  # older releases have bare assertions
    if "prefetch_factor" in options:
        gc.collect()  # torch's half-built iterator raises as it is collected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": None},
        {"batch_size": 4, "drop_last": True, "shuffle": True},
        {"batch_sampler": [[0, 1], [2]]},
        {"num_workers": 2, "persistent_workers": True, "timeout": 3, "in_order": False},
        {"num_workers": 1, "prefetch_factor": 5, "multiprocessing_context": "spawn"},
        {"dataset": SizedStream(), "batch_size": 2},
        {"dataset": SizedStream(), "batch_size": 2, "drop_last": True, "num_workers": 2},
        {"dataset": SizedStream(), "batch_size": None},
        {"dataset": []},
    ],
    ids=",".join,
)
def test_attributes_and_length_are_torchs(options):
    options = {"dataset": Noisy(), **options}
    ours, theirs = (loader_class(**options) for loader_class in LOADERS)
    for name in {p.name for p in TORCH_PARAMETERS} - {"self", "shuffle", "sampler", "batch_sampler"}:
        assert getattr(ours, name) == getattr(theirs, name), name
    assert type(ours.sampler) is type(theirs.sampler)
    assert type(ours.batch_sampler) is type(theirs.batch_sampler)
    assert len(ours) == len(theirs)


@pytest.mark.parametrize(
    "name", ["dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"]
)
def test_what_torch_freezes_is_frozen(name):
    with pytest.raises(ValueError, match=f"{name} attribute should not be set"):
        setattr(stoker.DataLoader([1]), name, None)


def test_other_attributes_are_read_when_an_iterator_is_built():
    def run(loader_class):
        loader = loader_class(Noisy(6), batch_size=2, num_workers=1)
        first = list(loader)
        loader.num_workers, loader.collate_fn, loader.worker_init_fn = 2, identity, seed_all
        loader.batch_sampler.sampler = [5, 3, 1]
        return first, list(loader), len(loader)

    same_as_torch(run)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_growing_dataset_shows(shuffle):
    def run(loader_class):
        data = [0, 1, 2]
        loader = loader_class(data, batch_size=2, shuffle=shuffle)
        before = len(loader), list(loader)
        data += [3, 4]
        return before, len(loader), len(iter(loader)), list(loader)

    same_as_torch(run)


def test_an_unsized_stream_has_no_length():
    with pytest.raises(TypeError):
        len(stoker.DataLoader(NoisyStream()))


def test_a_stream_longer_than_it_said_warns_as_often_as_torch():
    def run(loader_class):
        loader = loader_class(SizedStream(), num_workers=2)
        len(loader)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(loader)
        return sum("was reported to be 5" in str(warning.message) for warning in caught)

    assert same_as_torch(run) == 5


def test_more_workers_than_cores_warns():
    with pytest.warns(UserWarning, match="This DataLoader will create"):
        stoker.DataLoader([1], num_workers=psutil.cpu_count() + 1)


def test_a_subclass_can_be_generic_and_wrap_iteration():
    class Doubling(stoker.DataLoader[int]):
        def __init__(self, *args, factor, **kwargs):
            super().__init__(*args, **kwargs)
            self.factor = factor

        def __iter__(self):
            return (batch * self.factor for batch in super().__iter__())

    loader = Doubling([1, 2, 3], 2, factor=2, num_workers=1)
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert [batch.tolist() for batch in loader] == [[2, 4], [6]]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_running_loader_is_independent(duplicate):
    with stoker.DataLoader(range(8), batch_size=2, num_workers=1, persistent_workers=True) as loader:
        iterator = iter(loader)
        first = next(iterator)
        with duplicate(loader) as twin:
            whole = list(twin)
        assert_same([first, *iterator], whole)
        assert len(whole) == 4


def test_an_iterator_refuses_pickling():
    with pytest.raises(NotImplementedError):
        pickle.dumps(iter(stoker.DataLoader([1])))


def test_persistent_workers_have_one_iterator():
    with stoker.DataLoader([1, 2], num_workers=1, persistent_workers=True) as loader:
        assert iter(loader) is iter(loader)


def test_next_runs_inside_a_profiler_range():
    with torch.autograd.profiler.profile() as profile:
        list(stoker.DataLoader([1]))
    assert any(event.name.startswith("enumerate(DataLoader)#") for event in profile.function_events)


@pytest.mark.parametrize("persistent", [False, True])
def test_close_stops_the_workers_and_the_loader_can_start_again(persistent):
    loader = stoker.DataLoader(Calls(pid_of), None, num_workers=2, persistent_workers=persistent)
    iterator = iter(loader)
    pids = [next(iterator), next(iterator)]
    assert loader.close() is True
    assert not any(map(psutil.pid_exists, pids))
    assert next(iterator, None) is None
    assert loader.close() is True
    with loader as entered:
        pids = list(entered)
    assert entered is loader
    assert len(pids) == 8
    assert not any(map(psutil.pid_exists, pids))


def test_the_context_manager_lets_an_error_through():
    loader = stoker.DataLoader(Calls(pid_of), None, num_workers=1, persistent_workers=True)
    with pytest.raises(KeyError), loader:
        pid = next(iter(loader))
        raise KeyError
    assert not psutil.pid_exists(pid)


def test_breaking_out_stops_the_workers_at_once():
    loader = stoker.DataLoader(Calls(pid_of, 1000), None, num_workers=1)
    for pid in loader:
        assert psutil.pid_exists(pid)
        break
    assert not psutil.pid_exists(pid)


def test_dropping_a_persistent_loader_stops_its_workers():
    loader = stoker.DataLoader(Calls(pid_of), None, num_workers=1, persistent_workers=True)
    (pid,) = set(loader)
    del loader
    assert not psutil.pid_exists(pid)


def test_an_iterator_outlives_its_loader():
    sampler = BatchSampler(SequentialSampler(range(4)), 2, False)
    iterator = iter(stoker.DataLoader(range(4), batch_sampler=sampler, num_workers=1))
    assert [batch.tolist() for batch in iterator] == [[0, 1], [2, 3]]
    assert next(iterator, None) is None
