"""Choosing nodes for actors. Ray lets an actor that fits nowhere wait for ever, so room is checked first."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stoker._compat.ray import available_resources, node_affinity
from stoker.checks import group_rank
from stoker.engine.ray.connection import acquire
from stoker.errors import StokerError

RELEASE_SECONDS = 5.0  # for Ray to count the resources of actors that have just ended
_RELEASE_PAUSE = 0.1  # Ray has no event for that
_PLENTY = 1 << 20  # actors
_RESOURCES = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_OWN_PLACEMENT = ("scheduling_strategy", "label_selector", "placement_group")
_FIXED = (
    *("name", "namespace", "lifetime", "get_if_exists", "max_restarts", "max_task_retries"),
    *("max_concurrency", "concurrency_groups", "max_pending_calls", "allow_out_of_order_execution"),
)


class Settings(NamedTuple):
    """A `RayCluster`'s arguments."""

    address: str | None = None
    hosts: tuple[str, ...] | None = None
    actor_options: Mapping[str, Any] = {}


class Placement(NamedTuple):
    """Where one actor is to run."""

    options: dict[str, Any]
    demand: dict[str, float]
    node: str | None = None  # None: the user's options decide


def check_options(options: Mapping[str, Any], hosts: Sequence[str] | None) -> None:
    if fixed := [name for name in _FIXED if name in options]:
        raise ValueError(
            f"actor_options cannot set {fixed[0]}: Stoker orders each actor's work, replaces it and ends it."
        )
    if hosts is not None and (own := [name for name in _OWN_PLACEMENT if name in options]):
        raise ValueError(f"hosts and the actor option {own[0]} both decide where workers run: use only one")
    if not isinstance(options.get("resources") or {}, Mapping):
        raise TypeError(f"The actor option resources must be a dict of amounts, got {options['resources']!r}")
    amounts = {name: options.get(name) for name in _RESOURCES} | dict(options.get("resources") or {})
    for name, amount in amounts.items():
        if amount is not None and not (isinstance(amount, (int, float)) and 0 <= amount < math.inf):
            raise ValueError(f"In actor_options, {name} must be a number of at least 0, got {amount!r}")


class Placer:
    """Chooses the nodes for the actors of one loader or stage. Its owner releases its `connection`."""

    def __init__(self, settings: Settings) -> None:
        self.connection, self._hosts = acquire(settings.address), settings.hosts
        # On Stoker's own Ray they reserve no core, just as local processes do not.
        defaults = {"num_cpus": 0 if self.connection.is_own_cluster else 1, "enable_task_events": False}
        self._options = {**defaults, **settings.actor_options}
        try:
            nodes = self.connection.ray.nodes()
            for host in self._hosts or ():
                if not any(self._is_called(node, host) for node in nodes):
                    raise ValueError(
                        f"The host {host!r} is not in the Ray cluster, whose nodes are: {_list(nodes)}."
                    )
        except BaseException:
            self.connection.release().result()
            raise

    def choose(
        self, count: int, siblings: Sequence[str | None], *, reserve_cpus: bool = True
    ) -> list[Placement]:
        """Placements for `count` actors, spread as evenly as may be together with their siblings' nodes."""
        options = self._options if reserve_cpus else {**self._options, "num_cpus": 0}
        demand, usual_demand = _demand(options), _demand(self._options)
        if "CPU" not in demand and options.get("scheduling_strategy") in ("DEFAULT", "SPREAD"):
            options = {name: value for name, value in options.items() if name != "scheduling_strategy"}
        deadline = time.monotonic() + RELEASE_SECONDS
        while True:
            nodes = self._candidates()
            usable = self._usable(nodes)
            room = self._room(usable, demand, count)
            could_fit = sum(_fitting(node["Resources"], demand, count) for node in usable) >= count
            if could_fit and any(name in options for name in _OWN_PLACEMENT):
                # What a placement group holds does not show as room.
                return [Placement(options, demand)] * count
            if sum(room.values()) >= count:
                break
            # An actor that measured a dataset, and that no loader has taken over, gives way.
            if could_fit and (unused := next((h for h in self.connection.live_actors() if h.claim()), None)):
                unused.dismiss().result()
                continue
            if not could_fit or time.monotonic() > deadline:
                raise self._no_room(count, demand if usable else usual_demand, nodes, sum(room.values()))
            time.sleep(_RELEASE_PAUSE)
        placements, taken = [], Counter(siblings)
        for _ in range(count):
            node = min(
                +room, key=lambda node: (node in self.connection.suspect_nodes, taken[node], -room[node])
            )
            taken[node] += 1
            room[node] -= 1
            # Without `hosts`, Ray may go elsewhere if another trainer has just taken the room. But it would
            # take any node for an actor that reserves no CPU.
            may_move = self._hosts is None and "CPU" in demand
            strategy = node_affinity(self.connection.ray, node, may_go_elsewhere=may_move)
            placements.append(Placement({**options, "scheduling_strategy": strategy}, demand, node))
        return placements

    def replacement(self, siblings: Sequence[str | None], *, reserve_cpus: bool) -> Placement:
        """On a cluster that was full before it lost a node, sharing cores is better than ending the run."""
        room = self._room(self._candidates(), _demand(self._options), 1)
        has_room = any(node not in self.connection.suspect_nodes for node in +room)
        return self.choose(1, siblings, reserve_cpus=reserve_cpus and has_room)[0]

    def spare(self, present: int) -> tuple[int, int]:
        """How many actors this rank may add to `present`, by Ray's resources, and the nodes for them."""
        nodes, demand = self._usable(self._candidates()), _demand(self._options)
        share = (
            sum(_fitting(node["Resources"], demand, _PLENTY) for node in nodes) // (group_rank() or (0, 1))[1]
        )
        is_placed_by_user = any(name in self._options for name in _OWN_PLACEMENT)
        free = _PLENTY if is_placed_by_user else sum(self._room(nodes, demand, _PLENTY).values())
        return max(0, min(free, share - present)), len(nodes)

    def _candidates(self) -> list[Any]:
        nodes = [node for node in self.connection.ray.nodes() if node["Alive"]]
        if self._hosts is None:
            return nodes
        if chosen := [node for node in nodes if any(self._is_called(node, host) for host in self._hosts)]:
            return chosen
        raise StokerError(f"None of hosts={list(self._hosts)} is alive. The live nodes are: {_list(nodes)}.")

    def _usable(self, nodes: list[Any]) -> list[Any]:
        """Those that could hold a worker if they were idle. One without CPUs only where nothing else can."""
        fitting = [node for node in nodes if _fitting(node["Resources"], _demand(self._options), 1)]
        with_cpus = [node for node in fitting if node["Resources"].get("CPU")]
        return with_cpus if with_cpus and self._hosts is None else fitting

    def _is_called(self, node: Any, host: str) -> bool:
        name, address = node["NodeManagerHostname"].lower(), node["NodeManagerAddress"]
        if host.lower() in ("localhost", "127.0.0.1", "::1"):
            return bool(address == self.connection.ray.util.get_node_ip_address())
        return host.lower() in (node["NodeID"], address, name, name.split(".")[0], node["NodeName"].lower())

    def _room(self, nodes: list[Any], demand: dict[str, float], most: int) -> Counter[str]:
        """Ray's figures lag, so what this process has just placed is counted here too."""
        available = available_resources(self.connection.ray) if demand else {}
        room: Counter[str] = Counter()
        for node in nodes:
            key, left = node["NodeID"], Counter(node["Resources"])
            for handle in self.connection.live_actors():
                if handle.node == key:
                    left.subtract(handle.placement.demand)
            room[key] = min(_fitting(left, demand, most), _fitting(available.get(key, {}), demand, most))
        return room

    def _no_room(self, count: int, demand: dict[str, float], nodes: list[Any], room: int) -> StokerError:
        total = {name: sum(node["Resources"].get(name, 0) for node in nodes) for name in demand}
        where = "the Ray cluster" if self._hosts is None else f"hosts={list(self._hosts)}"
        return StokerError(
            f"Too few resources: {count} more worker{'s' * (count > 1)} would need {describe(demand)} each, "
            f"but there is room for {room} on {where}, with {describe(total)} in all. Use fewer workers, "
            'close other loaders, add nodes, or reserve less, as in actor_options={"num_cpus": 0.5}.'
        )


def describe(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items()) or "no resources"


def _demand(options: Mapping[str, Any]) -> dict[str, float]:
    demand = {resource: options.get(name) for name, resource in _RESOURCES.items()}
    demand.update(options.get("resources") or {})
    if kind := options.get("accelerator_type"):
        demand[f"accelerator_type:{kind}"] = 0.001  # as Ray reserves it
    return {name: amount for name, amount in demand.items() if amount}


def _fitting(resources: Mapping[str, float], demand: dict[str, float], most: int) -> int:
    counts = [int(resources.get(name, 0) / amount + 1e-6) for name, amount in demand.items()]
    return max(0, min(counts, default=most))


def _list(nodes: list[Any]) -> str:
    names = [
        f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID']})"
        for node in nodes
        if node["Alive"]
    ]
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
