"""Which of the libraries' loader classes `from_torch` takes over, and which it refuses."""

import monai
import pytest
import torch
import torch_geometric
import webdataset
from library_loaders import geometric_nodes, ring
from library_training import train

import stoker
from support.resuming import seed_trainer

pytestmark = pytest.mark.foreign_resources

GEOMETRIC = torch_geometric.loader


def dense_graphs():
    return [torch_geometric.transforms.ToDense(8)(ring(3 + index % 5, index)) for index in range(12)]


def events():
    nodes = torch.arange(12)
    return torch_geometric.data.TemporalData(src=nodes, dst=nodes.roll(1), t=nodes)


ACCEPTED = {
    "list": lambda **w: GEOMETRIC.DataListLoader([ring(n) for n in range(3, 15)], 4, shuffle=True, **w),
    "dense": lambda **w: GEOMETRIC.DenseDataLoader(dense_graphs(), 4, shuffle=True, **w),
    "random nodes": lambda **w: GEOMETRIC.RandomNodeLoader(ring(12), 3, shuffle=True, **w),
    "temporal": lambda **w: GEOMETRIC.TemporalDataLoader(events(), 4, neg_sampling_ratio=1.0, **w),
    "zip": lambda **w: GEOMETRIC.ZipLoader(
        [geometric_nodes(None, None) for _ in range(2)], batch_size=8, **w
    ),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_other_loaders_of_pytorch_geometric_keep_their_batches(name):
    runs = []
    for take_over in (stoker.DataLoader.from_torch, lambda loader: loader):
        seed_trainer(0)
        runs.append(train(take_over(ACCEPTED[name](num_workers=1)), epochs=1))
    assert runs[0] == runs[1]


REFUSED = {
    "monai.data.DataLoader": lambda: monai.data.ThreadDataLoader(range(4), repeats=2),
    "filter_per_worker=True": lambda: geometric_nodes(None, None, filter_per_worker=False),
    "stoker.Pipeline": lambda: webdataset.WebLoader(range(4)),
    "stoker.prefetch": lambda: GEOMETRIC.CachedLoader(ACCEPTED["dense"]()),
}


@pytest.mark.parametrize("way_out", REFUSED)
def test_a_class_that_changes_iteration_is_refused_with_the_way_out(way_out):
    with pytest.raises(TypeError, match=way_out):
        stoker.DataLoader.from_torch(REFUSED[way_out]())


def test_monais_collator_needs_no_dev_shm():
    def collate(samples):
        batch = monai.data.list_data_collate(samples)
        return batch, batch.is_shared()

    images = [monai.data.MetaTensor(torch.full((64, 64), float(number))) for number in range(4)]
    [(batch, is_shared)] = stoker.DataLoader(images, 4, num_workers=1, collate_fn=collate)
    assert (type(batch), batch[:, 0, 0].tolist(), is_shared) == (monai.data.MetaTensor, [0, 1, 2, 3], False)
