"""`from_torch` on timm's `PrefetchLoader`, which is the oracle."""

import copy
import itertools
import json

import pytest
import timm.data
import torch
from library_loaders import timm_prefetcher
from library_training import (
    WORKERS,
    batches_by_epoch,
    checkpoint,
    fingerprint,
    library_loader,
    resume,
    stoker_loader,
    train,
)
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import stoker
from support.matrix import sampled
from support.other_rank import beside_a_rank_with
from support.resuming import seed_trainer, trainer_generators
from support.torch_oracle import draws

pytestmark = pytest.mark.foreign_resources

CPU = torch.device("cpu")
IMAGES = torch.randint(256, (20, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def prefetcher(dataset, **options):
    loader = DataLoader(dataset, 4, **options)
    return timm.data.loader.PrefetchLoader(loader, device=CPU, re_prob=1.0, re_mode="pixel")


def only_erasing(folder, own_seed, **workers):
    return prefetcher(TensorDataset(IMAGES, torch.arange(20)), **workers)


class NoisyStream(IterableDataset):
    """Its last two samples draw too, although they make no batch."""

    def __iter__(self):
        return ((IMAGES[index] ^ torch.randint(8, (), dtype=torch.uint8), index) for index in range(14))


def stream(folder, own_seed, **workers):
    return prefetcher(NoisyStream(), drop_last=True, **workers)


VARIANTS = {
    "evaluation": {"is_training": False, "collate_fn": None},
    "bfloat16": {"img_dtype": torch.bfloat16, "re_mode": "rand", "re_count": 3},
    "split erasing": {"re_split": True},
    "scheduled sizes": {"input_size_choices": [8, 16], "batch_size_choices": [8, 4]},
}


@sampled(variant=VARIANTS, workers=WORKERS)
def test_the_batches_are_timms(files, variant, workers):
    runs = []
    for take_over in (stoker.DataLoader.from_torch, lambda loader: loader):
        with library_loader(timm_prefetcher, files, workers, **VARIANTS[variant]) as theirs:
            runs.append(train(take_over(theirs), epochs=2))
    assert runs[0] == runs[1]


@sampled(workers=WORKERS)
def test_a_stream_gives_timms_batches(files, workers):
    with library_loader(stream, files, workers) as loader:
        theirs = train(loader)
    with stoker_loader(stream, files, workers) as loader:
        assert train(loader) == theirs


def test_it_has_the_prefetchers_attributes(files):
    with library_loader(timm_prefetcher, files, "new") as theirs:
        ours = stoker.DataLoader.from_torch(theirs)
    assert isinstance(ours, stoker.DataLoader)
    assert (ours.sampler, ours.dataset, len(ours)) == (theirs.sampler, theirs.dataset, len(theirs))


def test_mixup_can_be_turned_off_between_epochs(files):
    runs = []
    for take_over in (stoker.DataLoader.from_torch, lambda loader: loader):
        with library_loader(timm_prefetcher, files, "persistent") as theirs:
            loader = take_over(theirs)
            assert loader.mixup_enabled
            first = [fingerprint(batch) for batch in loader]
            loader.mixup_enabled = False
            assert not loader.mixup_enabled
            runs.append((first, [fingerprint(batch) for batch in loader]))
    assert runs[0] == runs[1]


def test_without_a_mixing_collator_mixup_stays_off(files):
    with stoker_loader(only_erasing, files, "none") as loader:
        loader.mixup_enabled = True
        assert not loader.mixup_enabled


@pytest.mark.parametrize("build", [timm_prefetcher, only_erasing, stream])
@pytest.mark.parametrize("seed", [None, 0])
def test_a_resume_has_the_batch_that_was_held_back(files, build, seed):
    check_resumes(files, build, seed, "none")


@sampled(build=[timm_prefetcher, only_erasing, stream], seed=[None, 0], workers=["new", "persistent"])
def test_a_resume_has_that_batch_with_workers_too(files, build, seed, workers):
    check_resumes(files, build, seed, workers)


def check_resumes(files, build, seed, workers):
    saved, places = {}, []

    def save(step):
        saved[step] = checkpoint(loader)
        places.append((loader.epoch, loader.batches_done))

    with stoker_loader(build, files, workers, seed=seed) as loader:
        unbroken = train(loader, epochs=2, after_step=save)
    count = len(unbroken) // 2
    assert places == list(itertools.product((0, 1), range(1, count + 1)))
    for step in (1, count - 1, count, count + 2):
        with stoker_loader(build, files, workers, trainer_seed=1, seed=seed) as loader:
            resume(loader, saved[step])
            assert (loader.epoch, loader.batches_done) == places[step - 1]
            assert train(loader, epochs=2) == unbroken[step:]


def test_a_state_survives_json_a_second_save_and_a_copy(files):
    with stoker_loader(only_erasing, files, "none") as loader:
        batches = iter(loader)
        next(batches)
        state, generators = json.loads(json.dumps(loader.state_dict())), checkpoint(loader)[1]
        rest = list(map(fingerprint, batches))
        assert loader.state_dict().keys() == state.keys()
    with stoker_loader(only_erasing, files, "none") as first, copy.copy(first) as second:
        first.load_state_dict(state)
        resume(second, (checkpoint(copy.copy(first))[0], generators))
        assert list(map(fingerprint, second)) == rest


def test_lag_counts_from_the_batch_that_the_loop_has(files):
    with stoker_loader(only_erasing, files, "new") as loader:
        states = []
        for _ in loader:
            states.append(loader.state_dict())
            assert len(states) < 2 or loader.state_dict(lag=1) == states[-2]


def test_a_damaged_rng_state_is_refused(files):
    with stoker_loader(only_erasing, files, "none") as loader:
        damaged = loader.state_dict() | {"timm rank0": ["00000000 null"]}
        with pytest.raises(stoker.StateMismatch, match="damaged"):
            loader.load_state_dict(damaged)
        with pytest.warns(UserWarning, match="not be exact"):
            loader.load_state_dict(damaged, strict=False)


def test_with_seed_erasing_repeats_and_leaves_the_loops_generators_alone(files):
    runs = []
    for trainer_seed, workers in enumerate(["none", "new"]):
        with stoker_loader(only_erasing, files, workers, None, trainer_seed, seed=0) as loader:
            runs.append(batches_by_epoch(train(loader, epochs=2)))
            before = trainer_generators()
            list(loader)
            assert trainer_generators() == before
    assert runs[0] == runs[1]
    assert set(runs[0][0]).isdisjoint(runs[0][1])


class OneBad(TensorDataset):
    def __getitem__(self, index):
        if index == 9:
            raise OSError("unreadable")
        return super().__getitem__(index)


@pytest.mark.parametrize("seed", [None, 0])
def test_an_error_comes_at_its_own_batch_which_stays_owed(seed):
    theirs = prefetcher(OneBad(IMAGES, torch.arange(20)), num_workers=1)
    with stoker.DataLoader.from_torch(theirs, seed=seed) as loader:
        batches = iter(loader)
        assert [next(batches)[1][0] for _ in range(2)] == [0, 4]
        with pytest.raises(OSError, match="unreadable"):
            next(batches)
        state = loader.state_dict()
        assert [labels[0] for _, labels in batches] == [12, 16]
    with stoker.DataLoader.from_torch(only_erasing(None, None, num_workers=1), seed=seed) as loader:
        loader.load_state_dict(state)
        assert [labels[0] for _, labels in loader] == [8, 12, 16]


@pytest.mark.parametrize("seed", [None, 0])
def test_an_interrupt_during_erasing_loses_no_batch(files, seed):
    def interrupt(images):
        raise KeyboardInterrupt

    with stoker_loader(only_erasing, files, "none", seed=seed) as loader:
        batches, erase = iter(loader), loader.random_erasing
        next(batches)
        loader.random_erasing = interrupt
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        loader.random_erasing = erase
        with pytest.raises(stoker.StokerError, match="interrupted"):
            next(batches)
        loader.load_state_dict(loader.state_dict())
        assert [labels[0] for _, labels in loader] == [4, 8, 12, 16]


def test_a_load_or_close_ends_the_pass_without_the_held_batch(files):
    with stoker_loader(only_erasing, files, "new") as loader:
        next(batches := iter(loader))
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(stoker.StokerError, match="was loaded"):
            next(batches)
        next(batches := iter(loader))
        loader.close()
        assert list(batches) == []
        assert loader.batches_done == 2


def test_an_unused_iterator_draws_nothing(files):
    with stoker_loader(only_erasing, files, "new") as loader:
        iter(loader)
        found = draws()
    seed_trainer(0)
    assert found == draws()


def test_it_can_be_taken_over_again(files):
    with stoker_loader(timm_prefetcher, files, "new", seed=0) as first:
        second = stoker.DataLoader.from_torch(first, num_workers=1)
        assert batches_by_epoch(train(second, epochs=1)) == batches_by_epoch(train(first, epochs=1))


def test_what_cannot_be_taken_over_is_refused(files):
    class Mine(timm.data.loader.PrefetchLoader):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    theirs = only_erasing(files, None)
    with pytest.raises(TypeError, match="Mine changes how a loader iterates"):
        stoker.DataLoader.from_torch(Mine(theirs.loader, device=CPU))
    with pytest.raises(ValueError, match="use_prefetcher=False"):
        stoker.DataLoader.from_torch(theirs, device_transform=print)
    with pytest.raises(TypeError, match="without use_multi_epochs_loader"):
        stoker.DataLoader.from_torch(timm_prefetcher(files, None, use_multi_epochs_loader=True))


@pytest.mark.parametrize("seed", [None, 0])
def test_is_padding_describes_the_batch_that_the_loop_has(files, seed):
    loader = stoker.DataLoader.from_torch(only_erasing(files, None), seed=seed, uneven="pad")
    with beside_a_rank_with(len(loader) + 2):
        assert [loader.is_padding for _ in loader] == [False] * len(loader) + [True] * 2
