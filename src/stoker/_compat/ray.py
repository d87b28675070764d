"""What Stoker needs of Ray beyond its documented names. Importing this does not import Ray."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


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
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback, and look up no outside address
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
    }
    attributes: list[tuple[object, str, object]] = [
        (ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),  # that variable, as read at import
        # Without a dashboard this server only does usage reporting, and even when that is off it asks the
        # cloud metadata addresses where it runs.
        (services, "start_api_server", lambda *_, **__: (None, None)),
    ]
    # A signal to the trainer's group must leave it time to save. Elsewhere Ray needs that group to clean up.
    if sys.platform == "linux":
        attributes.append((services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True)))
    with ExitStack() as undo:
        undo.callback(os.environ.update, {name: os.environ[name] for name in variables.keys() & os.environ})
        for name, text in variables.items():
            undo.callback(os.environ.pop, name, None)
            os.environ[name] = text
        for module, name, value in attributes:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
