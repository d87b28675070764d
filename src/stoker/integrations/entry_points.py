"""What Lightning calls for each new `Trainer` and `Fabric`, wherever Stoker is installed.

Most of those runs have no loader of Stoker's. So nothing here imports the loader, checks a version or changes
a run until it meets one.
"""

from __future__ import annotations

from functools import cache, partial
from importlib import import_module
from typing import Any

from stoker._compat.fabric import wrap_setup_dataloaders
from stoker.integrations.lightning_callback import CallbackBase, is_stokers


def trainer_callback(package: str) -> CallbackBase:
    return _callback_class(package)()


def fabric_callbacks(package: str) -> list[Any]:
    """None: this is only the moment to have `setup_dataloaders` prepare Stoker's loaders."""
    wrap_setup_dataloaders(import_module(package).Fabric, partial(_setup_dataloaders, package))
    return []


lightning_trainer = partial(trainer_callback, "lightning.pytorch")
lightning_fabric = partial(fabric_callbacks, "lightning.fabric")
standalone_trainer = partial(trainer_callback, "pytorch_lightning")
standalone_fabric = partial(fabric_callbacks, "lightning_fabric")


@cache
def _callback_class(name: str) -> type[CallbackBase]:
    class StokerCallback(CallbackBase, import_module(name).Callback):  # type: ignore[misc]
        """The callback that Lightning adds by itself, for the package of that name."""

        package, is_automatic = name, True

        def __reduce__(self) -> tuple[Any, ...]:
            return trainer_callback, (name,)

    StokerCallback.__qualname__ = StokerCallback.__name__  # which profilers show
    return StokerCallback


def _setup_dataloaders(package: str, fabric: Any, own: Any, *loaders: Any, **options: Any) -> Any:
    if not any(map(is_stokers, loaders)):
        return own(*loaders, **options)
    from stoker.integrations.fabric_loader import set_up

    results = [
        set_up(package, fabric, own, loader, **options) if is_stokers(loader) else own(loader, **options)
        for loader in loaders
    ]
    return results[0] if len(results) == 1 else results
