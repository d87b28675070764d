"""Transforms with state, shared by the tests."""

import torch


class RunningSum:
    """Not a module; it fails if its total comes back on another device."""

    def __init__(self):
        self.total, self.calls = None, 0

    def __call__(self, x):
        self.total = x.sum() if self.total is None else self.total.add_(x.sum())
        assert self.total.device == x.device
        self.calls += 1
        return x + self.total * self.calls

    def state_dict(self):
        return {"total": self.total, "calls": self.calls}

    def load_state_dict(self, state):
        self.total, self.calls = state["total"], state["calls"]


class Drifting(torch.nn.Module):
    """Weights that stay, and every way in which a module changes."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([2.0, 3.0]))
        self.norm = torch.nn.BatchNorm1d(2)
        self.register_buffer("constant", torch.tensor([5.0, 7.0]))
        for name in ("through_data", "replaced", "late"):
            self.register_buffer(name, torch.zeros(2))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.through_data.data.add_(1)
        self.replaced = self.replaced + x.mean(0)
        if self.calls > 3:
            self.late.add_(1)
        drift = self.through_data + self.replaced + self.late + self.calls
        return self.norm(x) * self.weight + self.constant + self.norm.running_mean + drift

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class OwnStateDict(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


STATEFUL = [RunningSum, Drifting, OwnStateDict]
