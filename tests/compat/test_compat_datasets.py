"""What Stoker assumes about a Hugging Face stream's insides."""

import datasets
import pytest

from stoker._compat import datasets as hugging_face

pytestmark = pytest.mark.foreign_resources


def stream():
    return datasets.Dataset.from_dict({"n": range(8)}).to_iterable_dataset(num_shards=2)


def test_a_shuffle_buffer_is_found_behind_other_steps():
    assert not hugging_face.has_shuffle_buffer(stream().map(dict))
    assert hugging_face.has_shuffle_buffer(stream().shuffle(seed=0).map(dict))
    assert hugging_face.has_shuffle_buffer(datasets.interleave_datasets([stream(), stream().shuffle(seed=0)]))


def test_a_loaded_state_can_be_forgotten():
    first, second = stream(), stream()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 7
    hugging_face.forget_loaded_state(second)
    assert len(list(second)) == 8
