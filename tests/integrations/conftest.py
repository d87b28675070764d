import gc
import os
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def fresh_frameworks():
    """The frameworks keep their settings in singletons and in the environment."""
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def cheap_runs():
    """Each training collects garbage, which would walk all that was imported. Tiny models need one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)
