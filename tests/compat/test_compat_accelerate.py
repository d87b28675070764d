"""Each private name of Accelerate's that Stoker relies on still does what is expected of it."""

import pytest
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch.utils.data import DataLoader, Dataset

from stoker._compat import accelerate as compat

pytestmark = [pytest.mark.foreign_resources, pytest.mark.usefixtures("fresh_accelerate")]


def wrapped(kind, loader):
    """A subclass of one of Accelerate's wrappers, around the very loader."""
    settings = DataLoaderConfiguration(dispatch_batches=kind is DataLoaderDispatcher)
    wrapper = Accelerator(cpu=True, dataloader_config=settings).prepare(loader)
    assert type(wrapper) is kind
    return type("Hooked", (compat.WrapperHooks, kind), {})(wrapper, loader)


@pytest.mark.parametrize("kind", [DataLoaderShard, DataLoaderDispatcher])
def test_a_wrapper_reads_one_step_ahead_and_calls_the_hook_before_each_fetch(kind):
    events = []

    class Noting(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            events.append(f"fetch {index}")
            return index

    wrapper = wrapped(kind, loader := DataLoader(Noting()))
    wrapper.before_fetch = lambda: events.append("hook")
    for batch in wrapper:
        events.append(f"step {int(batch)}")
    assert wrapper.base_dataloader is loader
    expected = ["fetch 0", "hook", "fetch 1", "step 0", "hook", "hook", "step 1"]
    assert events[events.index("fetch 0") :] == expected


@pytest.mark.parametrize("kind", [DataLoaderShard, DataLoaderDispatcher])
def test_a_wrapper_sets_the_epoch_from_iteration_and_counts_whole_passes(kind):
    wrapper, epochs = wrapped(kind, DataLoader(range(2))), []
    wrapper.set_epoch = epochs.append
    list(wrapper), next(iter(wrapper)), list(wrapper)
    assert (epochs, wrapper.iteration) == ([0, 1, 1], 2)


def test_registered_loaders_is_the_accelerators_own_list():
    accelerator = Accelerator(cpu=True)
    registered = compat.registered_loaders(accelerator)
    wrapper = accelerator.prepare(DataLoader(range(2)))
    assert registered == [wrapper]


@pytest.mark.parametrize("is_prepared", [False, True])
def test_only_a_prepared_loader_is_handed_back(is_prepared):
    loader = DataLoader(range(2))
    if is_prepared:
        compat.set_prepared(loader)
    assert (Accelerator(cpu=True).prepare(loader) is loader) is is_prepared


def test_replace_skip_first_batches():
    accelerator = Accelerator(cpu=True)
    assert list(accelerator.skip_first_batches(dataloader=DataLoader(range(2)), num_batches=1)) == [1]
    assert [compat.replace_skip_first_batches(accelerator, max) for _ in range(2)] == [True, False]
    assert accelerator.skip_first_batches is max
