"""What Stoker needs of Ray beyond its documented names. Importing this does not import Ray."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

# Under `ray._private`: each name that is replaced while a local Ray starts, and the function that reads it.
_READERS = {
    "ray_constants.ENABLE_RAY_CLUSTER": "services.get_node_ip_address",
    "services.start_api_server": "node.Node.start_api_server",
    "services.ConsolePopen": "services.start_ray_process",
}


def missing_for_placement(ray: Any) -> str | None:
    """A name that `available_resources` or `node_affinity` uses, and this Ray lacks."""
    if _find(ray, "_private.state.available_resources_per_node") is None:
        return "ray._private.state.available_resources_per_node"
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    if "_spill_on_unavailable" not in inspect.signature(strategy).parameters:
        return "NodeAffinitySchedulingStrategy(_spill_on_unavailable=)"
    return None


def missing_for_local_start(ray: Any) -> str | None:
    """A name that `kept_to_this_machine` replaces, and this Ray lacks or no longer reads."""
    for name, reader in _READERS.items():
        code = getattr(inspect.unwrap(_find(ray, f"_private.{reader}")), "__code__", None)
        if _find(ray, f"_private.{name}") is None or code is None or name.split(".")[1] not in code.co_names:
            return f"ray._private.{name} in {reader}"
    return None


def _find(ray: Any, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), ray)


def is_client(ray: Any) -> bool:
    """The program has joined through a ray:// address."""
    is_connected = _find(ray, "util.client.ray.is_connected")
    return bool(is_connected and is_connected())


def available_resources(ray: Any) -> dict[str, dict[str, float]]:
    """By node id."""
    return dict(ray._private.state.available_resources_per_node())


def node_affinity(ray: Any, node: str, *, may_go_elsewhere: bool) -> Any:
    """A scheduling strategy. With `may_go_elsewhere`, a node that is full counts like one that is dead."""
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    return strategy(node, soft=may_go_elsewhere, _spill_on_unavailable=may_go_elsewhere)


@contextmanager
def kept_to_this_machine(ray: Any) -> Iterator[None]:
    """Around the start of a local Ray, which has no options for these."""
    services = ray._private.services
    attributes: list[tuple[object, str, object]] = [
        # RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER, which this process read as it imported Ray.
        (ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without a dashboard this server only does usage reporting, and even when that is off it asks the
        # cloud metadata addresses where it runs.
        (services, "start_api_server", lambda *_, **__: (None, None)),
    ]
    # A signal to the trainer's group must leave it time to save. Elsewhere Ray needs that group to clean up.
    if sys.platform == "linux":
        attributes.append((services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True)))
    with ExitStack() as undo:
        for module, name, value in attributes:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
