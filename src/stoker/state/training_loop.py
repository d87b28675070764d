"""The objects of the training loop, which a walk through a dataset must leave out."""

from __future__ import annotations

from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from stoker.state.code_variables import attributes_of, is_dataset, package_of

_FRAMEWORKS = {"accelerate", "ignite", "lightning", "lightning_fabric", "pytorch_lightning"}
_PARTS = {"DataLoader": "torch", "GradScaler": "torch", "LRScheduler": "torch", "Optimizer": "torch"}
_PARTS |= {"Pipeline": "stoker", "Trainer": "transformers"}
_BUILT_IN = (
    dict,
    list,
    tuple,
    str,
    int,
    float,
    bool,
    type(None),
    FunctionType,
    MethodType,
    BuiltinMethodType,
)


class TrainingLoop:
    """Tells which objects belong to the training loop. It remembers classes, so make one for each walk."""

    def __init__(self) -> None:
        self._is_part: dict[type, bool] = dict.fromkeys(_BUILT_IN, False)
        self._verdicts: dict[type, bool | None] = dict.fromkeys(_BUILT_IN, False)

    def includes(self, value: Any) -> bool:
        """A loader, an optimizer, a framework's object, or a trainer that holds one of the first two."""
        if (kind := type(value)) not in self._verdicts:
            self._verdicts[kind] = self._by_class(kind)
        if (verdict := self._verdicts[kind]) is not None:
            return verdict
        return any(map(self.is_part, set(map(type, list(attributes_of(value).values())))))

    def _by_class(self, kind: type) -> bool | None:
        """None if it depends on what the object holds."""
        if self.is_part(kind):
            return True
        if is_dataset(kind) or issubclass(kind, (type, ModuleType)):
            return False
        return None if _FRAMEWORKS.isdisjoint(map(package_of, kind.__mro__)) else True

    def is_part(self, kind: type) -> bool:
        """A loader, an optimizer or the like, as opposed to an object that holds one."""
        if kind not in self._is_part:
            named = [base for base in kind.__mro__ if base.__name__ in _PARTS]
            self._is_part[kind] = any(package_of(base) == _PARTS[base.__name__] for base in named)
        return self._is_part[kind]
