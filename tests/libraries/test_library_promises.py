"""The same batches, exact resume and recovery, with each library's datasets and transforms."""

from contextlib import ExitStack
from dataclasses import dataclass

import av
import monai
import pytest
from library_loaders import (
    MAP_STYLE,
    STREAMS,
    albumentations_masks,
    datasets_wrapped_shuffled_stream,
    monai_patches,
    webdataset_shards,
)
from library_training import (
    WORKERS,
    batches_by_epoch,
    checkpoint,
    library_loader,
    resume,
    stoker_loader,
    train,
)

import stoker
from support.faults import Fault
from support.matrix import sampled

pytestmark = [
    pytest.mark.foreign_resources,
    # Without `seed`, workers repeat the draws of a copied generator, as torch's do, and Stoker says so.
    pytest.mark.filterwarnings("ignore:.*generator:UserWarning"),
]

BUILDERS = [*MAP_STYLE, *STREAMS]
HIDDEN_STATE = [albumentations_masks, monai_patches, webdataset_shards, datasets_wrapped_shuffled_stream]
OWN_SEED = 7


@sampled(build=BUILDERS, workers=WORKERS)
def test_without_seed_the_batches_are_torchs(files, build, workers):
    vars(av.video.frame._thread_local).clear()  # torch's workers would hang on an earlier test's scaler
    with library_loader(build, files, workers, OWN_SEED) as loader:
        theirs = train(loader, epochs=2)
    with stoker_loader(build, files, workers, OWN_SEED) as loader:
        assert train(loader, epochs=2) == theirs


@sampled(build=[each for each in BUILDERS if each not in HIDDEN_STATE], seed=[None, 0], workers=WORKERS)
def test_a_resume_in_a_later_epoch_is_exact(files, build, seed, workers):
    check_resume(files, build, seed, workers)


@sampled(build=HIDDEN_STATE, seed=[None, 0], workers=WORKERS, pairs=True)
def test_so_is_one_that_needs_a_librarys_hidden_state(files, build, seed, workers):
    check_resume(files, build, seed, workers)


def check_resume(files, build, seed, workers):
    saved = {}

    def save(step):
        if (loader.epoch, loader.batches_done) == (1, 3):
            saved[step] = checkpoint(loader)

    with stoker_loader(build, files, workers, seed=seed) as loader:
        unbroken = train(loader, after_step=save)
    [(step, state)] = saved.items()
    with stoker_loader(build, files, workers, trainer_seed=1, seed=seed) as loader:
        resume(loader, state)
        assert train(loader) == unbroken[step:]


@dataclass
class Kill:
    """A batch transform that kills its worker in the first epoch, once."""

    fault: Fault

    def __call__(self, batch):
        self.fault.reach("transform", stoker.context().batch)
        return batch


@sampled(build=BUILDERS, seed=[None, 0], workers=["new", "persistent"])
def test_a_killed_worker_changes_no_batch(files, build, seed, workers, tmp_path):
    with stoker_loader(build, files, workers, OWN_SEED, seed=seed) as loader:
        unbroken = train(loader, epochs=2)
    fault = Fault(tmp_path, "sigkill", "transform", index=2)
    with stoker_loader(build, files, workers, OWN_SEED, seed=seed, batch_transform=Kill(fault)) as loader:
        assert train(loader, epochs=2) == unbroken
    assert fault.strikes == 1


@sampled(build=MAP_STYLE, workers=["new", "persistent"])
def test_with_seed_the_workers_do_not_show_and_each_epoch_is_augmented_anew(files, build, workers):
    runs = []
    for trainer_seed, each in enumerate(["none", workers]):
        # In one order, so that only the augmentation can tell the epochs apart.
        with stoker_loader(build, files, each, None, trainer_seed, seed=0, shuffle=False) as loader:
            runs.append(batches_by_epoch(train(loader, epochs=2)))
    assert runs[0] == runs[1]
    assert set(runs[0][0]).isdisjoint(runs[0][1])


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_smart_cache_resumes_only_where_the_loop_has_moved_it_again(is_updated):
    def build():
        dataset = monai.data.SmartCacheDataset(list(range(32)), None, 0.5, 16, progress=False)
        dataset.start()
        stack.callback(dataset.shutdown)
        return stack.enter_context(stoker.DataLoader(dataset, 4))

    with ExitStack() as stack:
        first, second = build(), build()
        first.dataset.update_cache()
        next(rest := iter(first))
        second.load_state_dict(first.state_dict())
        if is_updated:
            second.dataset.update_cache()
            assert [batch.tolist() for batch in second] == [batch.tolist() for batch in rest]
        else:
            with pytest.raises(stoker.StateMismatch, match="update_cache"):
                next(iter(second))


def test_a_smart_cache_over_files_in_another_order_is_refused():
    files = [{"image": f"scans/{number}.nii"} for number in range(32)]
    first, second = (
        stoker.DataLoader(monai.data.SmartCacheDataset(files, None, 0.5, progress=False, seed=seed), 4)
        for seed in (0, 1)
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(stoker.StateMismatch, match="another order"):
        next(iter(second))
