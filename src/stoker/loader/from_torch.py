"""`DataLoader.from_torch`: reading back the arguments that a torch loader was built with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch.utils.data
from torch.utils.data import (
    BatchSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from stoker._compat import torch as torch_private
from stoker.engine.budget import TORCH_PREFETCH_FACTOR
from stoker.loader.data_loader import DataLoader
from stoker.loader.timm_loader import TimmLoader, is_timm_prefetcher, prefetcher_options
from stoker.sampling.bucket_sampler import BucketSampler
from stoker.sampling.samplers import SeededShuffle

TorchLoader = torch.utils.data.DataLoader

_ORDER = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_NEED_WORKERS = (
    "executor",
    "multiprocessing_context",
    "persistent_workers",
    "prefetch_factor",
    "prefetch_next_epoch",
    "sample_timeout",
    "timeout",
)

# By the name of the package and of the class that changes iteration.
_WAYS_OUT = {
    ("monai", "ThreadDataLoader"): (
        "Give from_torch a monai.data.DataLoader. For a loading thread, pass "
        'executor="thread", num_workers=1, or device=.'
    ),
    ("timm", "MultiEpochsDataLoader"): (
        "Call create_loader without use_multi_epochs_loader: its persistent workers do the same job."
    ),
    ("torchdata", "StatefulDataLoader"): (
        "Build a stoker.DataLoader with the same arguments: it has state_dict and load_state_dict too."
    ),
    ("webdataset", "WebLoader"): (
        "Build a stoker.DataLoader with the same arguments, and move the stages that follow the WebLoader "
        "into the dataset or into a stoker.Pipeline."
    ),
    **{
        ("torch_geometric", name): "Build it with filter_per_worker=True."
        for name in ("NodeLoader", "LinkLoader", "ZipLoader")
    },
}
_WAY_OUT = (
    "Build a stoker.DataLoader from its dataset, and do the rest in batch_transform or in a subclass. "
    "Or keep it, and overlap it with your loop through stoker.prefetch(loader)."
)


def from_torch(kind: type[DataLoader[Any]], loader: Any, options: Mapping[str, Any]) -> DataLoader[Any]:
    if is_timm_prefetcher(loader):
        _check_iteration(loader, lambda owner: owner.__module__.startswith("timm."))
        inherited = _arguments(loader.loader, options)
        return TimmLoader(**inherited | prefetcher_options(loader, options) | dict(options))
    inherited = _arguments(loader, options)
    if isinstance(loader, TimmLoader):
        kind, inherited["random_erasing"] = TimmLoader, loader.random_erasing
    if isinstance(sampler := loader.batch_sampler, BucketSampler) and not isinstance(loader, DataLoader):
        sampler.next_loaders_epoch = sampler.epoch  # torch's loader has counted its passes there
    return kind(**inherited | dict(options))


def _arguments(loader: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The loader's arguments, less those that `options` rule out."""
    _check_loader(loader)
    is_stokers = isinstance(loader, DataLoader)
    names = inspect.signature((DataLoader if is_stokers else TorchLoader).__init__).parameters
    arguments = {name: getattr(loader, name) for name in list(names)[1:] if name not in _ORDER}
    arguments["dataset"] = torch_private.given_dataset(loader)
    arguments |= _order(loader, arguments["dataset"], options)

    # torch fills in these defaults, which depend on other arguments or mean something else to Stoker.
    if loader.collate_fn is (default_convert if loader.batch_sampler is None else default_collate):
        del arguments["collate_fn"]
    if not is_stokers and loader.prefetch_factor == TORCH_PREFETCH_FACTOR:
        del arguments["prefetch_factor"]

    ruled_out: list[str] = []
    if options.get("num_workers") == 0:
        ruled_out += _NEED_WORKERS
    if options.get("executor", "process") != "process":
        ruled_out.append("multiprocessing_context")
    if options.get("seed") is not None:
        ruled_out.append("generator")
    if options.get("generator") is not None:
        ruled_out.append("seed")
    return {name: value for name, value in arguments.items() if name not in ruled_out}


def _order(loader: Any, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that decide which samples make a batch."""
    sampler, batches = loader.sampler, loader.batch_sampler
    if options.get("batch_sampler") is not None:
        return {}
    is_plain = batches is None or type(batches) is BatchSampler
    is_made_by_torch = batches is None or (is_plain and batches.sampler is sampler)
    if not is_made_by_torch:
        if not (changed := [name for name in _ORDER if name in options]):
            return {"batch_sampler": batches}
        if not is_plain:
            raise ValueError(
                f"The loader's {type(batches).__name__} decides its batches, so {changed[0]} cannot be "
                "changed: pass another batch_sampler"
            )
        sampler = batches.sampler

    order: dict[str, Any] = {"batch_size": None if batches is None else batches.batch_size}
    if batches is not None and options.get("batch_size", 1) is not None:
        order["drop_last"] = batches.drop_last
    if isinstance(dataset, IterableDataset) or options.get("sampler") is not None:
        return order
    shuffle = _shuffle_that_made(sampler, dataset, loader.generator)
    # A sampler is kept as the same object, unless it was made from an argument that now changes.
    is_stale = not options.keys().isdisjoint(("dataset", "generator", "seed", "shuffle"))
    is_stale |= options.get("num_workers") == "auto"  # which implies a seed
    if shuffle is not None and (is_stale or isinstance(sampler, SeededShuffle)):
        return order | {"shuffle": shuffle}
    return order | {"sampler": sampler}


def _shuffle_that_made(sampler: Any, dataset: Any, generator: torch.Generator | None) -> bool | None:
    """The value of `shuffle` for which a loader makes this sampler, if there is one."""
    kind = type(sampler)
    if kind not in (SequentialSampler, RandomSampler, SeededShuffle) or sampler.data_source is not dataset:
        return None
    if kind is not RandomSampler:
        return kind is SeededShuffle
    is_permutation = not sampler.replacement and len(sampler) == len(dataset)
    return True if is_permutation and sampler.generator is generator else None


def _check_loader(loader: Any) -> None:
    kind = type(loader)  # not isinstance: a framework's wrapper may report the class of the loader inside
    if not issubclass(kind, TorchLoader):
        raise TypeError(
            f"from_torch needs a torch.utils.data.DataLoader, and {_name(kind)} is not one. {_way_out(kind)}"
        )

    def is_harmless(owner: type) -> bool:
        # PyTorch Geometric's loaders add a step in the trainer only where their workers do not take it.
        is_geometric = owner.__module__.startswith("torch_geometric.")
        is_idle = is_geometric and bool(getattr(loader, "filter_per_worker", False))
        return is_idle or owner in (TorchLoader, DataLoader, TimmLoader)

    _check_iteration(loader, is_harmless)
    if kind.__len__ is not TorchLoader.__len__ and _length(kind, loader) != _length(TorchLoader, loader):
        raise TypeError(
            f"{_name(kind)} has a length of its own, which a stoker.DataLoader would not have. {_WAY_OUT}"
        )


def _check_iteration(loader: Any, is_harmless: Callable[[type], bool]) -> None:
    owners = [(kind, vars(kind)) for kind in type(loader).__mro__ if not is_harmless(kind)]
    for owner, attributes in [(type(loader), vars(loader)), *owners]:
        for name in torch_private.ITERATION_HOOKS:
            if name in attributes:
                raise TypeError(
                    f"{_name(owner)} changes how a loader iterates, in {name}, so a stoker.DataLoader "
                    f"would not give its batches. {_way_out(owner)}"
                )


def _length(kind: Any, loader: Any) -> int | None:
    try:
        return int(kind.__len__(loader))
    except (TypeError, NotImplementedError):
        return None


def _way_out(kind: type) -> str:
    return _WAYS_OUT.get((kind.__module__.partition(".")[0], kind.__name__), _WAY_OUT)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
