import os
from unittest import mock

import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def fresh_frameworks():
    """The frameworks keep their settings in singletons and in the environment."""
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
