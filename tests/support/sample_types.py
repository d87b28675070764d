"""Types of a user's own, for samples and batches."""

import collections
import dataclasses

import torch

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Tagged(torch.Tensor):
    pass
