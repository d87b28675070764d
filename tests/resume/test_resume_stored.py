"""States that another process, and in time another release, has written."""

import json

import numpy as np
import pytest
from write_stored_states import KINDS, STORED

from stoker.state.serialize import FORMAT_VERSION
from support.resuming import train


def test_each_kind_is_stored_in_the_present_format():
    assert {path.stem for path in (STORED / f"v{FORMAT_VERSION}").iterdir()} == set(KINDS)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.json")), ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_a_stored_state_resumes_with_the_stored_batches(path):
    stored, (case, _) = json.loads(path.read_text()), KINDS[path.stem]
    loader = case.loader(entropy=99)
    loader.load_state_dict(stored["state"])
    (rest,) = train(case, loader, [stored["epoch"]])
    assert [marks for marks, _ in rest] == [marks for marks, _ in stored["rest"]] != []
    for (_, noise), (_, wanted) in zip(rest, stored["rest"], strict=True):
        np.testing.assert_allclose(noise, wanted, rtol=1e-12)  # a Gaussian's last bit is the C library's
