"""Classes and functions that the other process cannot import: local ones, lambdas, a notebook's.

A class that the trainer made must come back as that very class, or `isinstance` fails on a batch.
So it travels with the `id` that it has in the trainer, and by value only in case that is not found.
"""

from __future__ import annotations

import ast
import functools
import sys
import weakref
from enum import Enum
from pathlib import Path
from typing import Any

import cloudpickle


class Peer(Enum):
    """What the reader of a pickle has in common with its writer."""

    FORKED = "has our __main__"  # also a worker's view of its trainer
    SPAWNED = "ran our script again, up to its __main__ guard"
    REMOTE = "has only our packages"


_Reference = tuple[int, str, bytes | None]  # a class's id where it was made, its name, and its pickle

trainer_ids: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()  # of a job's classes
_references: weakref.WeakKeyDictionary[type, _Reference] = weakref.WeakKeyDictionary()
# The pickle is part of the key, because a class that a worker made may have the id of one that is gone.
_resolved: weakref.WeakValueDictionary[_Reference, type] = weakref.WeakValueDictionary()
_copies: weakref.WeakSet[type] = weakref.WeakSet()


def can_import(definition: Any, peer: Peer) -> bool:
    module, name = getattr(definition, "__module__", None), definition.__qualname__
    found = sys.modules.get(module or "")
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not definition:
        return module == "builtins"  # NoneType and its like, which pickle knows
    if module not in ("__main__", "__mp_main__") or peer is Peer.FORKED:
        return True
    return peer is Peer.SPAWNED and name.split(".")[0] in _script_names()


def reduce_class(kind: type) -> tuple[Any, ...]:
    if kind in trainer_ids:
        return _find_class, (trainer_ids[kind], kind.__name__, None)
    if kind not in _references:
        try:
            by_value = cloudpickle.dumps(kind)
        except Exception:
            by_value = None  # a forked peer does not need it
        _references[kind] = (id(kind), kind.__name__, by_value)
    return _find_class, _references[kind]


def reduce_function(function: Any) -> tuple[Any, ...]:
    return cloudpickle.loads, (cloudpickle.dumps(function),)


def _find_class(identity: int, name: str, by_value: bytes | None) -> type:
    reference = (identity, name, by_value)
    kind = _resolved.get(reference) or _search(identity, name)
    if kind is None:
        if by_value is None:
            raise TypeError(f"The class {name} cannot be pickled. Define it at the top level of a module.")
        kind = cloudpickle.loads(by_value)
        _copies.add(kind)
        _references.setdefault(kind, reference)
    _resolved[reference] = kind
    return kind


def _search(identity: int, name: str) -> type | None:
    unvisited, seen = [object], set()
    while unvisited:
        for kind in type.__subclasses__(unvisited.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                unvisited.append(kind)
                is_original = kind.__name__ == name and kind not in _copies
                if is_original and trainer_ids.get(kind, id(kind)) == identity:
                    return kind
    return None


@functools.cache
def _script_names() -> frozenset[str]:
    """What the main script defines outside its guard, where a spawned worker finds it too."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    # multiprocessing does not run these again.
    if not path or not Path(path).is_file() or Path(path).stem in ("__main__", "ipython"):
        return frozenset()
    try:
        statements = ast.parse(Path(path).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    return frozenset(node.name for node in statements if isinstance(node, (ast.ClassDef, ast.FunctionDef)))
