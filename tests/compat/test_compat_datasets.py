"""What Stoker assumes about a Hugging Face stream's insides."""

import datasets
import pytest
from datasets.distributed import split_dataset_by_node

from stoker._compat import datasets as hugging_face

pytestmark = pytest.mark.foreign_resources


def stream():
    return datasets.Dataset.from_dict({"n": range(8)}).to_iterable_dataset(num_shards=2)


def test_a_stream_shows_that_it_was_split_by_node():
    assert not hugging_face.is_split_by_node(stream())
    assert hugging_face.is_split_by_node(split_dataset_by_node(stream(), 0, 2).map(dict))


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


def test_a_loaded_position_shows_at_once_and_applies_to_one_pass_of_its_epoch():
    first, second = stream(), stream()
    first.set_epoch(3)
    rows = iter(first)
    next(rows)
    second.load_state_dict(state := first.state_dict())
    position = hugging_face.LoadedPosition(second)
    assert (second.state_dict(), position.is_used) == (state, False)
    assert list(second) == list(rows)
    assert position.is_used
    assert len(list(second)) == 8


def test_a_stream_can_be_made_to_show_its_start():
    read = stream()
    list(read)
    hugging_face.show_start(read)
    assert read.state_dict() == stream().state_dict()


def test_the_users_code_is_told_from_the_librarys():
    def ahead(first):
        return hugging_face.calls_user_ahead(datasets.interleave_datasets([first, first]))

    assert not ahead(stream().rename_column("n", "m").remove_columns([]))
    assert ahead(stream().map(dict))
    assert ahead(stream().filter(bool))
    assert not hugging_face.calls_user_ahead(stream().map(dict))
    assert hugging_face.calls_user_ahead(stream().map(dict, batched=True))
