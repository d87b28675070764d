"""`stoker.Cache` with each library's datasets and transforms."""

import json
import os
import subprocess
import sys
import traceback

import albumentations
import library_cached
import monai
import numpy as np
import pytest
import torch
from library_cached import BUILDERS, COUNT, WITH_TRANSFORMS, NoCache, Recipe, cached_loader
from library_training import checkpoint, resume, train

import stoker
from support.matrix import sampled
from support.resuming import seed_trainer

pytestmark = [
    pytest.mark.fork,
    pytest.mark.foreign_resources,
    # Without `seed`, workers repeat the draws of a copied generator, as torch's do, and Stoker says so.
    pytest.mark.filterwarnings("ignore:.*generator:UserWarning"),
]


@pytest.fixture
def cache():
    with stoker.Cache() as cache:
        yield cache


def steps(build, files, cache, recipe=None, epochs=2, **options):
    seed_trainer(0)
    with cached_loader(build, files, cache, recipe, **options) as loader:
        return train(loader, epochs)


def counts(cache):
    stats = cache.stats()
    return {"hits": stats.hits, "misses": stats.misses, "entries": stats.entries}


@sampled(build=BUILDERS, seed=[None, 0], workers=[0, 2])
def test_the_batches_are_the_same_and_the_second_epoch_only_hits(files, cache, build, seed, workers):
    options = {"seed": seed, "num_workers": workers}
    assert steps(build, files, cache, **options) == steps(build, files, NoCache(), **options)
    assert counts(cache) == {"hits": COUNT, "misses": COUNT, "entries": COUNT}


SPAWNED = [
    pytest.param(build, marks=() if build is library_cached.albumentations_masks else pytest.mark.full)
    for build in BUILDERS
    if build not in (library_cached.h5py_opened_early, library_cached.lmdb_images)  # they cannot be pickled
]


@pytest.mark.parametrize("build", SPAWNED)
def test_so_it_is_with_spawned_workers(files, cache, build):
    spawned = steps(build, files, cache, seed=0, num_workers=1, multiprocessing_context="spawn")
    assert spawned == steps(build, files, NoCache(), seed=0)
    assert counts(cache) == {"hits": COUNT, "misses": COUNT, "entries": COUNT}


@pytest.mark.parametrize("workers", [(0, 2), pytest.param((2, 0), marks=pytest.mark.full)], ids=str)
def test_a_second_run_on_a_folder_only_hits(files, tmp_path, workers):
    for run, count in enumerate(workers):
        command = [sys.executable, library_cached.__file__, files, tmp_path / "cache", str(count)]
        environment = os.environ | {"PYTHONHASHSEED": str(run + 1)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == {build.__name__: float(run) for build in BUILDERS}
        assert "no later run" not in done.stderr


@pytest.mark.parametrize("build", BUILDERS)
def test_a_changed_parameter_gives_fresh_values(files, cache, build):
    before, after = (steps(build, files, cache, Recipe(size), 1, seed=0) for size in (24, 20))
    assert before != after == steps(build, files, NoCache(), Recipe(20), 1, seed=0)
    assert counts(cache) == {"hits": 0, "misses": 2 * COUNT, "entries": 2 * COUNT}


@sampled(build=WITH_TRANSFORMS, seed=[None, 0], workers=[0, 2])
def test_a_random_transform_in_the_cached_part_is_refused(files, cache, build, seed, workers):
    with pytest.raises((ValueError, RuntimeError)) as raised:  # MONAI's Dataset wraps it
        steps(build, files, cache, Recipe(is_random=True), 1, seed=seed, num_workers=workers)
    assert "Move that part to `transform`" in "".join(traceback.format_exception(raised.value))
    assert cache.stats().hits == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_albumentations_resized_between_epochs_is_followed(files, cache, workers):
    resize = albumentations.Resize(20, 20)
    paths = sorted(files.glob("images/*/*"))
    dataset = cache.dataset(library_cached.Segmentation(paths, albumentations.Compose([resize])))
    loader = stoker.DataLoader(dataset, 8, num_workers=workers)
    for resize.height in (20, 20, 9, 9):
        assert {batch["image"].shape[1] for batch in loader} == {resize.height}
    assert counts(cache) == {"hits": 2 * COUNT, "misses": 2 * COUNT, "entries": COUNT}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_format_that_is_set_between_epochs_is_followed(files, cache, workers):
    dataset = cache.dataset(library_cached.table(files))
    loader = stoker.DataLoader(dataset, 8, num_workers=workers, collate_fn=list)
    for name, kind in (("numpy", np.ndarray), ("torch", torch.Tensor)):
        dataset.set_format(name)
        assert {type(row["image"]) for batch in loader for row in batch} == {kind}


def test_monai_inverts_a_hit_that_another_copy_of_the_transforms_computed(files, cache):
    pipelines = [library_cached.monai_parts(files, Recipe()) for _ in range(2)]
    for scans, fixed, _ in pipelines:
        function = cache.function(fixed)
        results = [function(scan) for scan in scans[:8]]
        assert monai.transforms.Invertd("image", fixed, "image")(results[-1])["image"].shape == (1, 32, 32)
    assert counts(cache) == {"hits": 8, "misses": 8, "entries": 8}


@sampled(build=BUILDERS, seed=[None, 0], workers=[0, 2], is_warm=[False, True])
def test_a_resume_is_exact(files, cache, build, seed, workers, is_warm):
    saved, options = {}, {"seed": seed, "num_workers": workers}

    def save(step):
        if (loader.epoch, loader.batches_done) == (1, 3):
            saved[step] = checkpoint(loader)

    seed_trainer(0)
    with cached_loader(build, files, cache, **options) as loader:
        unbroken = train(loader, 2, after_step=save)
    [(step, state)] = saved.items()
    if not is_warm:
        cache.clear()
    seed_trainer(1)
    with cached_loader(build, files, cache, **options) as loader:
        resume(loader, state)
        assert train(loader, 2) == unbroken[step:]
