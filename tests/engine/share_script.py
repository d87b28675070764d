"""One rank, which writes down its share of the host and what a loader makes of it.

Usage: share_script.py FOLDER [STRATEGY], where STRATEGY has Lightning start two ranks.
"""

import json
import os
import sys
import warnings
from pathlib import Path

import threadpoolctl

from stoker.rank_share import rank_share


def pool_sizes(_):
    return sorted({pool["num_threads"] for pool in threadpoolctl.threadpool_info()})


def write(rank, **more):
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(rank_share()._asdict() | more))


def load(fabric):
    import stoker

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = {"num_workers": 2, "collate_fn": pool_sizes, "multiprocessing_context": "fork"}
        pools = list(stoker.DataLoader(range(2), **options))
    write(fabric.global_rank, pools=pools, warnings=[str(each.message) for each in caught])
    fabric.barrier()


if __name__ == "__main__":
    if len(sys.argv) > 2:
        from lightning.fabric import Fabric

        Fabric(accelerator="cpu", devices=2, strategy=sys.argv[2]).launch(load)
    else:
        write(os.environ.get("LOCAL_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
