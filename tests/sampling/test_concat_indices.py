import numpy as np
import pytest

from stoker.sampling.mixture import ConcatIndices


@pytest.mark.parametrize("sizes", [[], [0], [3], [0, 2, 0, 0, 3, 1, 0], np.array([2, 2])])
def test_lists_every_sample_of_every_member(sizes):
    expected = [(number, index) for number, size in enumerate(sizes) for index in range(size)]
    indices = ConcatIndices(iter(sizes))
    assert list(indices) == expected
    assert len(indices) == len(expected)
    for outside in (-1, len(expected)):
        with pytest.raises(IndexError, match=f"index {outside} is outside"):
            indices[outside]


def test_gives_plain_ints_at_any_size():
    found = ConcatIndices(np.array([2**31 - 1] * 3, dtype=np.int32))[np.int64(2**32)]
    assert found == (2, 2)
    assert [type(part) for part in found] == [int, int]


def test_bad_input():
    with pytest.raises(ValueError, match=r"sizes\[1\] is -2"):
        ConcatIndices([1, -2])
    with pytest.raises(TypeError, match=r"sizes\[0\] is of type float"):
        ConcatIndices([1.5])
    with pytest.raises(TypeError):
        ConcatIndices([3])[1.0]
