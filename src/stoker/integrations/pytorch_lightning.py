"""`StokerCallback`, for the Trainer of the `pytorch_lightning` package."""

from __future__ import annotations

from pytorch_lightning import Callback

from stoker.integrations.lightning_callback import CallbackBase

__all__ = ["StokerCallback"]


class StokerCallback(CallbackBase, Callback):  # type: ignore[misc]  # its hooks name the other Trainer
    """The callback of `stoker.integrations.lightning`, for the `pytorch_lightning` package.

    Args:
        strict: With False, a checkpoint that cannot be resumed exactly is a warning and not an error.

    Example:
        trainer = pytorch_lightning.Trainer(callbacks=[StokerCallback(strict=False)])
    """

    package = "pytorch_lightning"
