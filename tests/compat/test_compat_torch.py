"""Each private name of torch's that Stoker relies on still does what is expected of it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from stoker._compat import torch as torch_private
from stoker._compat import torch_gpus
from support.torch_oracle import assert_same


def test_collate_with_the_default_map_is_default_collate():
    samples = [{"x": torch.ones(2), "y": (1, 0.5, "a")}] * 2
    collated = torch_private.collate(samples, collate_fn_map=torch_private.default_collate_fn_map)
    assert_same(collated, default_collate(samples))


@pytest.mark.parametrize("sample", [torch.ones(1), np.ones(1)], ids=["tensor", "array"])
def test_default_collate_reads_the_map_at_each_call(sample, monkeypatch):
    monkeypatch.setitem(
        torch_private.default_collate_fn_map, torch.Tensor, lambda batch, collate_fn_map: "mine"
    )
    assert default_collate([sample]) == "mine"


def test_the_stock_handlers_are_those_in_the_map():
    kinds = {"tensor": torch.Tensor, "array": np.ndarray, "int": int, "float": float}
    handlers = {name: torch_private.default_collate_fn_map[kind] for name, kind in kinds.items()}
    assert handlers == torch_private.STOCK_COLLATE


def test_is_profiling():
    with torch.autograd.profiler.profile():
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def test_set_worker_info_reaches_get_worker_info(monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.worker._worker_info", None)
    torch_private.set_worker_info(1, 3, 7, "data")
    info = get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 3, 7, "data")


def test_pin_memory_walks_containers():
    class Pins:
        def pin_memory(self):
            return "pinned"

    assert torch_private.pin_memory({"a": [Pins(), 1]}) == {"a": ["pinned", 1]}


def test_sparse_parts_are_the_memory_of_an_uncoalesced_tensor():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    indices, values = torch_private.sparse_parts(tensor)
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2.0, 3.0])
    values.zero_()
    assert not tensor.to_dense().any()


def test_reported_length_is_known_once_len_was_called():
    class Sized(IterableDataset):
        def __len__(self):
            return 5

        def __iter__(self):
            return iter(range(5))

    loader = torch.utils.data.DataLoader(Sized(), batch_size=2)
    assert torch_private.reported_length(loader) is None
    len(loader)
    assert torch_private.reported_length(loader) == 5


def test_torchs_constructor_leaves_the_iterator_attribute_that_lightning_clears():
    assert vars(torch.utils.data.DataLoader([1]))["_iterator"] is None


def test_a_persistent_iterator_is_kept_where_torch_keeps_its_own():
    loader = torch.utils.data.DataLoader([1], num_workers=1, persistent_workers=True)
    assert iter(loader) is torch_private.persistent_iterator(loader)
    assert None in torch_private.without_iterator(vars(loader)).values()
    torch_private.keep_iterator(loader, None)
    assert torch_private.persistent_iterator(loader) is None


def test_version_of_counts_changes_in_place():
    tensor = torch.zeros(2)
    assert torch_private.version_of(tensor) < torch_private.version_of(tensor.add_(1))
    with torch.inference_mode():
        assert torch_private.version_of(torch.zeros(2)) == 0


def test_worker_info_notes_what_is_read(monkeypatch):
    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_info", None)
    torch_private.set_worker_info(1, 2, 3, "data", reads := set())
    assert not reads & {"id", "num_workers"}
    assert torch.utils.data.get_worker_info().id == 1
    assert reads & {"id", "num_workers"} == {"id"}


def test_the_iteration_hooks_are_attributes_of_the_loader():
    assert set(torch_private.ITERATION_HOOKS) <= vars(torch.utils.data.DataLoader).keys()


def test_a_datapipe_is_found_inside_its_wrapper():
    datapipe = torch.utils.data.datapipes.iter.IterableWrapper(range(3))
    assert torch_private.given_dataset(torch.utils.data.DataLoader(datapipe)) is datapipe


def test_set_openmp_threads_limits_only_the_calling_thread():
    def limited():
        before = torch.get_num_threads()
        torch_private.set_openmp_threads(before + 1)
        return torch.get_num_threads() - before

    before = torch.get_num_threads()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(limited).result() == 1
    assert torch.get_num_threads() == before


def test_is_compiled():
    def function(x):
        return x

    assert torch_private.is_compiled(torch.compile(function, backend="eager"))
    assert not any(map(torch_private.is_compiled, (function, torch.compiler.disable(function), int)))


class WithExtraState(torch.nn.Linear):
    def get_extra_state(self):
        return "extra"


@pytest.mark.parametrize("has_hook", [False, True])
def test_state_entries_are_those_of_state_dict(has_hook):
    shared = torch.nn.BatchNorm1d(2)
    shared.register_buffer("passing", torch.ones(1), persistent=False)
    module = torch.nn.Sequential(shared, torch.nn.Sequential(WithExtraState(2, 2, bias=False), shared))
    if has_hook:
        shared.register_state_dict_post_hook(lambda _, entries, prefix, __: entries.update({prefix + "x": 1}))
    entries, expected = torch_private.state_entries(module), module.state_dict()
    assert list(entries) == list(expected)
    assert_same([getattr(value, "data", value) for value in entries.values()], list(expected.values()))


@pytest.mark.cuda
def test_a_gpu_that_holds_a_tensor_has_a_context():
    tensor = torch.ones(1, device="cuda")
    assert torch_gpus.initialized_module(torch) is torch.cuda
    assert torch_gpus.has_context(torch.cuda, tensor.device.index)


def test_no_accelerator_is_initialized_by_asking():
    was_initialized = torch.cuda.is_initialized()
    assert torch_gpus.initialized_module(torch) is (torch.cuda if was_initialized else None)
    assert torch.cuda.is_initialized() == was_initialized
    assert torch_gpus.initialized_module(None) is None
