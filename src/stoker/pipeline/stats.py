"""A pipeline's `stats()`, from the counters of its stages."""

from __future__ import annotations

from dataclasses import replace

from stoker.observe.bottleneck import explained
from stoker.observe.counters import SLOWEST, ConsumerCounters
from stoker.observe.stats import StageStats, Stats, share, stage_name
from stoker.pipeline.batch import Batch
from stoker.pipeline.chain import Chain
from stoker.pipeline.to_device import ToDevice


def stats_of(chain: Chain, consumer: ConsumerCounters) -> Stats:
    loop, counters = consumer.loop_seconds, chain.counters
    pools = [equipment.workers for equipment in chain.equipment]
    stages = tuple(
        StageStats(
            each.name,
            each.items,
            each.workers,
            each.busy_seconds,
            share(each.busy_seconds, loop * max(1, each.workers)),
            each.put_seconds,
            each.get_seconds,
        )
        for each in counters
    )
    slow = [
        replace(entry, place=stage_name(number, each.name))
        for number, each in enumerate(counters)
        for entry in each.slowest.entries
    ]
    stats = Stats.of(
        consumer,
        consumer.batches,
        restarts=sum(pool.restarts for pool in pools),
        buffered_bytes=sum(pool.buffered_bytes for pool in pools),
        fetch_seconds=stages[0].busy_seconds,
        collate_seconds=sum(stage.busy_seconds for stage in stages if stage.name == Batch.name),
        device_seconds=sum(stage.busy_seconds for stage in stages if stage.name == ToDevice.name),
        worker_busy=tuple(
            share(pool.busy_seconds.get(worker, 0.0), loop)
            for pool, stage in zip(pools, stages[1:], strict=True)
            for worker in range(stage.workers)
        ),
        stages=stages,
        slowest=tuple(sorted(slow, key=lambda entry: -entry.seconds)[:SLOWEST]),
    )
    return explained(stats)
