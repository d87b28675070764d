import os
from unittest import mock

import pytest


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its settings in singletons and in the environment."""
    from accelerate.state import AcceleratorState, GradientState

    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
