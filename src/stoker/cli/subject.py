"""What FILE.py:FACTORY gives, and the arguments with which a loader like it is made."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.utils import data

from stoker import global_rng
from stoker.cli.host import BadTarget, split_target
from stoker.engine.budget import TORCH_PREFETCH_FACTOR
from stoker.fetch.lazy import LazyDataset
from stoker.loader.data_loader import DataLoader
from stoker.loader.drawn_seed import DrawnSeed
from stoker.loader.options import DefaultPrefetch
from stoker.pipeline.api import Pipeline
from stoker.sampling.samplers import SeededShuffle

Emit = Callable[[Any], None]  # with which a job sends what it knows so far

_DEFAULTS = {name: each.default for name, each in inspect.signature(DataLoader.__init__).parameters.items()}
_ORDERING = ("self", "dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_LOADABLE = (data.DataLoader, data.Dataset)
_DEFAULT_COLLATORS = (data.default_collate, data.default_convert)


class Subject:
    """The user's imported file and what its factory makes, inside the host process.

    The global RNGs are seeded first, as a training script would.
    """

    def __init__(self, target: str) -> None:
        self.target = target
        file, factory = split_target(target)
        seed_globals(0)
        with _blamed(f"importing {file}"):
            module = _import(file)
        try:
            self._factory: Any = functools.reduce(getattr, factory.split("."), module)
        except AttributeError:
            public = [pair for pair in vars(module).items() if pair[0][0] != "_" and callable(pair[1])]
            own = [name for name, value in public if getattr(value, "__module__", None) == module.__name__]
            hint = f"; it defines {', '.join(own[:12])}" if own else ""
            raise BadTarget(f"{file} has no {factory}{hint}") from None
        if not callable(self._factory):
            kind = type(self._factory).__name__
            raise BadTarget(f"{target} is a {kind}, not a function that returns a dataset or a loader")

    def build(self) -> Any:
        """Call the factory. Everything below describes what it made last."""
        with _blamed(f"{self.target}()"):
            made = self.made = self._factory()
        is_map = (
            hasattr(made, "__getitem__") and hasattr(made, "__len__") and not isinstance(made, (str, dict))
        )
        if not (is_map or isinstance(made, (data.DataLoader, data.IterableDataset, Pipeline))):
            raise BadTarget(f"{self.target}() returned a {type(made).__name__}, not a dataset or a loader")
        if isinstance(made, tuple) and any(isinstance(each, _LOADABLE) for each in made):
            raise BadTarget(f"{self.target}() returned a tuple: have it return one dataset or loader")
        self.is_loader = isinstance(made, data.DataLoader)
        self.dataset: Any = made.dataset if self.is_loader else made
        self.is_stream = isinstance(self.dataset, data.IterableDataset)
        return made

    def arguments(self, batch_size: int) -> dict[str, Any]:
        """Those that differ from the defaults. `batch_size` is for a bare dataset."""
        if not self.is_loader:
            return {"batch_size": batch_size} | ({} if self.is_stream else {"shuffle": True})
        loader = self.made
        given = {name: getattr(loader, name, default) for name, default in _DEFAULTS.items()}
        unchanged = {name for name in given if name in _ORDERING or given[name] == _DEFAULTS[name]}
        if loader.collate_fn in _DEFAULT_COLLATORS:
            unchanged.add("collate_fn")
        if isinstance(given["seed"], DrawnSeed):
            unchanged.add("seed")
        prefetch = loader.prefetch_factor
        is_torchs_default = prefetch == TORCH_PREFETCH_FACTOR and not isinstance(loader, DataLoader)
        if isinstance(prefetch, DefaultPrefetch) or is_torchs_default:
            unchanged.add("prefetch_factor")
        return self._ordering() | {name: value for name, value in given.items() if name not in unchanged}

    def _ordering(self) -> dict[str, Any]:
        loader, sampler = self.made, self.made.sampler
        if loader.batch_size is None and loader.batch_sampler is not None:
            return {"batch_sampler": loader.batch_sampler}
        ordering = {"batch_size": loader.batch_size} | ({"drop_last": True} if loader.drop_last else {})
        if self.is_stream or (
            type(sampler) is data.SequentialSampler and sampler.data_source is loader.dataset
        ):
            return ordering
        is_shuffle = type(sampler) is SeededShuffle or (
            type(sampler) is data.RandomSampler
            and not sampler.replacement
            and sampler.data_source is loader.dataset
            and sampler.num_samples == len(loader.dataset)
            and sampler.generator is loader.generator
        )
        return ordering | ({"shuffle": True} if is_shuffle else {"sampler": sampler})


def user_objects(loader: DataLoader[Any]) -> dict[str, Any]:
    """The user's objects that make a batch, by argument name. A `LazyDataset` is built."""
    dataset = loader.dataset.instance() if isinstance(loader.dataset, LazyDataset) else loader.dataset
    return {"dataset": dataset, "collate_fn": loader.collate_fn, "batch_transform": loader.batch_transform}


def seed_globals(number: int) -> None:
    global_rng.seed_all(bytes([number]) * 32)


def described(error: BaseException) -> str:
    """The type and the message, without the traceback that a worker's error carries in it."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    if any("Traceback (most recent call last)" in line for line in lines):
        lines = [line for line in lines if not re.match(r"\s|.*Traceback \(most", line)]
    return f"{type(error).__name__}: {' '.join(lines)[:400]}".removesuffix(": ")


@contextlib.contextmanager
def _blamed(action: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = (__file__, contextlib.__file__, importlib.__file__)
        theirs = [frame for frame in frames if frame.filename not in ours and frame.filename[0] != "<"]
        place = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
        raise BadTarget(f"{action} raised {described(error)}{place}") from None


def _import(file: str) -> Any:
    """Under its own name where that is free, so that spawned workers find it too."""
    path = Path(os.path.abspath(file))
    sys.argv = [str(path)]
    if packages := list(itertools.takewhile(_is_package, path.parents)):
        root = packages[-1].parent
        parts = path.relative_to(root).with_suffix("").parts
        if path.suffix == ".py" and "." not in path.stem and parts[0] not in sys.modules:
            # As a member of its package, for relative imports. Its own folder, last, hides no library.
            sys.path[:] = [str(root), *sys.path, str(path.parent)]
            return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules and "." not in path.stem else "stoker_subject"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()
