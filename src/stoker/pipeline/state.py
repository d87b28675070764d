"""The stored form of a pipeline's state: a version, and one leaf under a key that names the rank."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker.errors import StateMismatch, StokerError, mismatch
from stoker.order import stored
from stoker.pipeline.source import Unsaved
from stoker.pipeline.stage import Position
from stoker.pipeline.trail import Trail

_KEY = "pipeline_rank_"


class Saved(NamedTuple):
    source: str  # its kind
    steps: list[str]
    seed: int | None
    noise: int  # the seed, or the random number that stood in for one
    epoch: int
    source_epoch: int | None
    received: int
    position: Position


def complain(error: Exception, strict: bool) -> None:
    if strict:
        raise error
    warnings.warn(f"{error} Going on, since strict=False.", stacklevel=4)


def cannot_resume(reason: str) -> StokerError:
    return StokerError(f"This pipeline cannot resume exactly: {reason}.")


def layers(position: Position | None) -> list[Position]:
    """The position and all those upstream of it, the source's first."""
    found = []
    while position is not None:
        found.append(position)
        position = position[0]
    return found[::-1]


def to_state(saved: Saved) -> dict[str, Any]:
    parts: list[stored.Frozen] = []

    def plain(field: Any) -> Any:
        if isinstance(field, Unsaved):
            raise cannot_resume(field.reason)
        if isinstance(field, stored.Frozen):
            parts.append(field)
            return {"part": len(parts)}
        if isinstance(field, Trail):
            return {"trail": list(field)}
        return list(field) if isinstance(field, tuple) else field

    rank, world_size = _rank_and_world_size()
    fields = [[plain(field) for field in layer[1:]] for layer in layers(saved.position)]
    head = stored.freeze({**saved._asdict(), "position": fields, "world_size": world_size})
    return {stored.VERSION_KEY: stored.FORMAT_VERSION, f"{_KEY}{rank}": stored.to_leaf([head, *parts])}


def from_state(state: Mapping[str, Any], strict: bool) -> Saved:
    stored.check_version(state)
    rank, world_size = _rank_and_world_size()
    key = f"{_KEY}{rank}"
    if key not in state:
        others = [name for name in state if str(name).startswith(_KEY)]
        if not others:
            raise StateMismatch(
                f"This is not a pipeline's state, or it is damaged (saved keys: {list(state)[:8]}, "
                f"present code expects: {key!r})."
            )
        key = others[0]
        complain(mismatch("the rank", key.removeprefix(_KEY), str(rank), "Each rank saves its own."), strict)
    parts = stored.from_leaf(state[key], key)

    def rich(field: Any) -> Any:
        if isinstance(field, dict):
            return parts[field["part"]] if "part" in field else Trail(field["trail"])
        return tuple(field) if isinstance(field, list) else field

    try:
        head = stored.thaw(parts[0])
        position = None
        for fields in head["position"]:
            position = (position, *map(rich, fields))
        saved = Saved(*(position if name == "position" else head[name] for name in Saved._fields))  # type: ignore[arg-type]
        saved_world_size = head["world_size"]
    except (LookupError, TypeError, ValueError) as error:
        raise stored.damaged(f"the value of {key!r}", state[key], "a pipeline's position") from error
    if saved_world_size != world_size:
        complain(mismatch("the world size", saved_world_size, world_size), strict)
    return saved


def _rank_and_world_size() -> tuple[int, int]:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1
