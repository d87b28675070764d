"""`stoker.RayCluster`. Importing this imports neither Ray nor torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stoker.engine.protocol import Watcher
from stoker.engine.ray.backend import RayBackend
from stoker.engine.ray.placement import Settings, check_options
from stoker.engine.ray.startup import split_address

if TYPE_CHECKING:
    from torch.utils.data import Dataset


class RayCluster:
    """Where workers run, as Ray actors. Pass it as `executor=`, to any number of loaders and pipelines.

    Args:
        address: The head's "HOST:PORT", or "auto". A Ray that the program has joined already comes first.
            With neither, and no RAY_ADDRESS, Stoker runs a local Ray for as long as it has workers.
        hosts: The nodes that workers may run on, each by host name, address or Ray node id.
        actor_options: For each actor, as in Ray's `.options()`: `num_cpus`, `resources`, `runtime_env`...

    Example:
        >>> cluster = stoker.RayCluster("head:6379", actor_options={"num_cpus": 2})
        >>> loader = stoker.DataLoader(dataset, batch_size=64, num_workers=16, executor=cluster)
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        hosts: Iterable[str] | None = None,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(address, (str, type(None))):
            raise TypeError(f'address must be a string such as "head:6379", or None, got {address!r}')
        if address is not None and address not in ("auto", "local"):
            split_address(address)
        if not isinstance(actor_options, (Mapping, type(None))):
            raise TypeError(f"actor_options must be a dict of Ray's actor options, got {actor_options!r}")
        self.address = address
        self.hosts = None if hosts is None else _checked_hosts(hosts)
        self.actor_options = dict(actor_options or {})
        check_options(self.actor_options, self.hosts)

    def dataset(
        self, factory: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Dataset[Any]:
        """A dataset that is built once in each worker, and never in the trainer.

        This starts the first worker and waits for it, to learn the dataset's kind and length.

        Args:
            factory: Returns a map-style dataset or an `IterableDataset`, the same one in every worker.
            args: Its positional arguments.
            kwargs: Its keyword arguments.

        Example:
            >>> dataset = cluster.dataset(ImageFolder, ("/scratch/train",), {"transform": augment})
            >>> loader = stoker.DataLoader(dataset, batch_size=64, num_workers=16, executor=cluster)
        """
        from stoker.fetch.ray_dataset import remote_dataset

        return remote_dataset(self._settings(), factory, args, kwargs)

    def backend(self, watcher: Watcher | None = None) -> RayBackend:
        """For Stoker's own use: what keeps the actors of one loader or stage."""
        return RayBackend(self._settings(), watcher)

    def _settings(self) -> Settings:
        return Settings(self.address, self.hosts, self.actor_options)

    def __repr__(self) -> str:
        return f"RayCluster({self.address!r}, hosts={self.hosts!r}, actor_options={self.actor_options!r})"


def _checked_hosts(hosts: Iterable[str]) -> tuple[str, ...]:
    names = tuple(hosts) if isinstance(hosts, Iterable) and not isinstance(hosts, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"hosts must be a list of host names, addresses or Ray node ids, got {hosts!r}")
    if not names:
        raise ValueError("hosts is empty: with hosts[rank::world_size], there must be a host for each rank")
    return names
