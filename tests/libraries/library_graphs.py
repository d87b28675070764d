"""A dataset of PyTorch Geometric, for a spawned worker to import without the other libraries."""

import torch
from torch_geometric.data import Data, InMemoryDataset


class Rings(InMemoryDataset):
    def __init__(self, count, transform):
        super().__init__(transform=transform)
        graphs = []
        for label in range(count):
            nodes = torch.arange(3 + label % 5)
            edges = torch.stack([nodes, nodes.roll(1)])
            graphs.append(Data(edge_index=edges, pos=edges.T.float(), y=torch.tensor([label])))
        self.data, self.slices = self.collate(graphs)
