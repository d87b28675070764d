"""`StokerCallback`, for the Trainer of the `lightning` package."""

from __future__ import annotations

from stoker.integrations import require

require("lightning", extra="lightning")

from lightning.pytorch import Callback

from stoker.integrations.lightning_callback import CallbackBase

__all__ = ["StokerCallback"]


class StokerCallback(CallbackBase, Callback):
    """A callback that makes `fit(ckpt_path=...)` exact, and keeps a loader's options when it is rebuilt.

    Each checkpoint gets the position and the global RNG state of every rank. The workers stop with the run.
    Lightning adds one by itself where Stoker is installed, so pass it only to set `strict`.

    Args:
        strict: A checkpoint that cannot be resumed exactly raises `StateMismatch`. With False that is a
            warning, and training goes on as well as it can.

    Example:
        trainer = lightning.Trainer(callbacks=[StokerCallback(strict=False)])
        loader = stoker.DataLoader(dataset, batch_size=32, shuffle=True, seed=0)
        trainer.fit(module, loader, ckpt_path="before-stoker.ckpt")
    """

    package = "lightning.pytorch"
