"""What Stoker needs of Lightning Fabric beyond its documented names. It imports no Fabric."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from stoker._compat.names import require_names


def check_names(package: str) -> None:
    require_names(package, {"wrappers:_FabricDataLoader": "_dataloader"})


def loader_inside(wrapper: Any) -> Any:
    return wrapper._dataloader


def wrap_setup_dataloaders(fabric_class: Any, hook: Callable[..., Any]) -> None:
    """It then calls `hook(fabric, own, ...)`, where `own` is Fabric's method."""
    own = fabric_class.setup_dataloaders

    @wraps(own)
    def setup_dataloaders(self: Any, *loaders: Any, **options: Any) -> Any:
        return hook(self, partial(own, self), *loaders, **options)

    if not hasattr(own, "stoker_hook"):
        vars(setup_dataloaders)["stoker_hook"] = hook
        fabric_class.setup_dataloaders = setup_dataloaders


def wrap_method(fabric: Any, name: str, hook: Callable[..., Any]) -> None:
    """On this object, the method then calls `hook(own, ...)`, where `own` is Fabric's."""
    vars(fabric)[name] = partial(hook, partial(getattr(type(fabric), name), fabric))
