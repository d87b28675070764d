"""What Stoker needs of Accelerate beyond its documented names."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate import Accelerator

from stoker._compat.names import require_names

_NAMES = {
    "accelerator:Accelerator": "_dataloaders step",
    "data_loader:DataLoaderShard": "_update_state_dict base_dataloader begin iteration",
    "data_loader:DataLoaderDispatcher": "_update_state_dict iteration slice_fn",
    "data_loader:SeedableRandomSampler": "initial_seed",
}


def check_names() -> None:
    require_names("accelerate", _NAMES)


class WrapperHooks:
    """A base to put before `DataLoaderShard` or `DataLoaderDispatcher`, to run either around any loader.

    Their constructors build a loader of torch's, so this takes the attributes of a finished `wrapper`.
    """

    def __init__(self, wrapper: Any, loader: Any) -> None:
        vars(self).update(vars(wrapper), base_dataloader=loader, use_stateful_dataloader=False)

    def before_fetch(self) -> None:
        """Called before each `next()` on the loader but perhaps the first, and once more at its end."""

    def _update_state_dict(self) -> None:
        self.before_fetch()


def registered_loaders(accelerator: Accelerator) -> list[Any]:
    """The accelerator's own list of what it has prepared."""
    loaders: list[Any] = accelerator._dataloaders
    return loaders


def set_prepared(loader: object) -> None:
    """`accelerator.prepare` hands a prepared loader back as it is."""
    vars(loader)["_is_accelerate_prepared"] = True


def wrap_gather_for_metrics(accelerator: Accelerator, function: Callable[..., Any]) -> None:
    """`function` gets the accelerator and then the method's arguments."""
    vars(accelerator)["gather_for_metrics"] = partial(function, accelerator)


def replace_skip_first_batches(accelerator: Accelerator, function: Callable[..., Any]) -> bool:
    """False if that had been done already."""
    is_new = "skip_first_batches" not in vars(accelerator)
    vars(accelerator)["skip_first_batches"] = function
    return is_new
