"""`stoker.pack`, against a slow reference and a real model."""

import itertools
import random
import subprocess
import sys
from collections import UserDict

import numpy as np
import pytest
import torch

import stoker
from stoker.stream import packing

KEYS = ["input_ids", "position_ids", "labels"]


def plain(rows):
    return [{name: values.tolist() for name, values in row.items()} for row in rows]


def labelled(sequence, separator):
    """The pairs of a token and its label."""
    tokens = sequence["input_ids"] if isinstance(sequence, dict) else sequence
    labels = sequence.get("labels", tokens) if isinstance(sequence, dict) else tokens
    pairs = list(zip(tokens, labels, strict=True))
    if separator is not None:
        pairs.append((separator, -100 if labels[-1:] == [-100] else separator))
    return pairs


def reference(sequences, length, separator=None, pad=None, drop_last=False):
    cells = []
    for sequence in sequences:
        position = 0
        for token, label in labelled(sequence, separator):
            if len(cells) % length == 0:
                position = 0
            cells.append((token, position, label if position else -100))
            position += 1
    if not drop_last:
        cells += [(separator if pad is None else pad, place, -100) for place in range(-len(cells) % length)]
    rows = [cells[start : start + length] for start in range(0, len(cells) - length + 1, length)]
    return [dict(zip(KEYS, map(list, zip(*row, strict=True)), strict=True)) for row in rows]


def random_sequences(rng, longest):
    sequences = []
    for _ in range(rng.randrange(60)):
        tokens = [rng.randrange(3, 100) for _ in range(rng.choice([0, longest, rng.randint(0, longest)]))]
        labels = [rng.choice([-100, token + 1]) for token in tokens]
        sequences.append(rng.choice([tokens, {"input_ids": tokens}, {"input_ids": tokens, "labels": labels}]))
    return sequences


def disguised(rng, sequence):
    if isinstance(sequence, dict):
        return rng.choice([dict, UserDict])({key: disguised(rng, value) for key, value in sequence.items()})
    forms = [list, tuple, np.array, torch.tensor, lambda values: np.repeat(np.array(values, ">i2"), 2)[::2]]
    if -100 not in sequence:
        forms += [bytes, lambda values: np.array(values, rng.choice(["u1", "i1", "u2", "i4", "u4", "u8"]))]
    return rng.choice(forms)(sequence)


@pytest.fixture(params=[1, 24, packing.BLOCK_TOKENS])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(packing, "BLOCK_TOKENS", request.param)
    monkeypatch.setattr(packing, "WINDOW_ROWS", (1, request.param))


@pytest.mark.usefixtures("any_block_size")
def test_rows_equal_the_reference():
    for seed in range(300):
        rng = random.Random(seed)
        length = rng.choice([1, 2, 5, 8, 64])
        options = {"separator": rng.choice([None, 0, 1]), "pad": rng.choice([None, 0, 2])}
        options["drop_last"] = rng.random() < 0.3 or set(options.values()) == {None}
        sequences = random_sequences(rng, rng.choice([3, 8, 70]))
        given = rng.choice([list, iter])([disguised(rng, sequence) for sequence in sequences])
        assert plain(stoker.pack(given, length, **options)) == reference(sequences, length, **options), seed


@pytest.mark.usefixtures("any_block_size")
def test_without_splitting_each_sequence_comes_once_and_whole():
    for seed in range(200):
        rng = random.Random(seed)
        length, separator = rng.choice([1, 2, 5, 8, 64]), rng.choice([None, 1])
        sequences = random_sequences(rng, length - (separator is not None))
        options = {"separator": separator, "pad": 0, "split": False}
        rows = plain(stoker.pack([disguised(rng, sequence) for sequence in sequences], length, **options))
        found = []
        for row in rows:
            starts = [place for place, position in enumerate(row["position_ids"]) if position == 0]
            assert starts[0] == 0
            for start, stop in itertools.pairwise([*starts, length]):
                tokens, positions, labels = (row[name][start:stop] for name in KEYS)
                assert positions == list(range(stop - start))
                assert labels[0] == -100
                if tokens[0] == 0:
                    assert (set(tokens), set(labels), stop, start > 0) == ({0}, {-100}, length, True)
                else:
                    found.append((tokens, labels[1:]))
        expected = filter(None, (labelled(sequence, separator) for sequence in sequences))
        assert sorted(found) == sorted(([t for t, _ in s], [label for _, label in s[1:]]) for s in expected)
        full = rows[:-1] if rows and rows[-1]["input_ids"][-1] == 0 else rows
        assert plain(stoker.pack(sequences, length, drop_last=True, **options)) == full


def test_a_worked_example():
    sequences = [[5, 6], {"input_ids": [7, 8, 9], "labels": [-100, -100, 9]}, []]
    assert plain(stoker.pack(sequences, 5, separator=1, pad=0)) == [
        {"input_ids": [5, 6, 1, 7, 8], "position_ids": [0, 1, 2, 0, 1], "labels": [-100, 6, 1, -100, -100]},
        {"input_ids": [9, 1, 1, 0, 0], "position_ids": [0, 1, 0, 0, 1], "labels": [-100, 1] + [-100] * 3},
    ]


@pytest.mark.parametrize("length", [4096, 100_000])
def test_sequences_and_rows_longer_than_a_block(length):
    sequences = [list(range(size)) for size in (70_000, 3, 150_000)]
    assert plain(stoker.pack(sequences, length, separator=7)) == reference(sequences, length, 7)


def test_without_splitting_little_is_padding_and_lengths_are_not_sorted():
    sizes = np.random.default_rng(0).lognormal(5, 1, 20_000).astype(int).clip(1, 1024)
    rows = list(stoker.pack([np.ones(size, np.int8) for size in sizes], 1024, pad=0, split=False))
    assert len(rows) * 1024 < 1.005 * sizes.sum()
    longest = [row["position_ids"].max() for row in rows[:100]]
    assert longest != sorted(longest, reverse=True)


@pytest.mark.parametrize("split", [True, False])
def test_rows_are_plain_writable_and_independent(split):
    source = np.arange(1, 9).reshape(2, 4)
    first, second = stoker.pack(source, 4, pad=0, split=split)
    assert type(first) is dict
    assert list(first) == KEYS
    for values in first.values():
        assert (type(values), values.dtype, values.shape) == (np.ndarray, np.int64, (4,))
        assert values.flags.c_contiguous
        assert values.any()
        values[:] = 0
    assert plain([second]) == reference([[5, 6, 7, 8]], 4, pad=0)
    assert source.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize("split", [True, False])
def test_an_endless_generator_that_reuses_its_array(split):
    def endless():
        array = np.empty(3, np.int64)
        for number in itertools.count():
            array[:] = number
            yield array

    rows = itertools.islice(stoker.pack(endless(), 4, separator=0, split=split), 3)
    assert [row["input_ids"].tolist() for row in rows] == [[0, 0, 0, 0], [1, 1, 1, 0], [2, 2, 2, 0]]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([], 0), {"pad": 0}, ValueError, "length must be an integer of at least 1"),
        (([], 4.0), {"pad": 0}, TypeError, "length must be an integer"),
        (([], 4), {}, ValueError, "Give pad or separator, or drop_last=True"),
        (([], 4), {"split": False, "drop_last": True}, ValueError, "split=False needs a token"),
        (([], 4), {"separator": "</s>"}, TypeError, "separator must be an integer"),
        (([], 4), {"pad": 2**70}, ValueError, "pad must fit in 64 bits"),
        ((UserDict(input_ids=[[1]]), 4), {"pad": 0}, TypeError, r"pass \['input_ids'\]"),
        (("text", 4), {"pad": 0}, TypeError, "sequences of token ids"),
        ((None, 4), {"pad": 0}, TypeError, "not iterable"),
    ],
)
def test_arguments_are_checked_at_the_call(arguments, options, error, message):
    with pytest.raises(error, match=message):
        stoker.pack(*arguments, **options)


@pytest.mark.parametrize(
    ("sequence", "error", "message"),
    [
        ([1, 2.5], TypeError, r"got \[1, 2.5\]"),
        ([1, None], TypeError, r"got \[1, None\]"),
        ([2**63], TypeError, "fit in int64"),
        ([[1, 2]], TypeError, "flat"),
        (None, TypeError, "got None"),
        (7, TypeError, "got 7"),
        ("text", TypeError, "got 'text'"),
        (np.ones(2), TypeError, "an array of float64"),
        (np.ones(2, bool), TypeError, "an array of bool"),
        (np.array([2**63], np.uint64), TypeError, "fit in int64"),
        (torch.ones(1, 2, dtype=torch.long), TypeError, r"shape \(1, 2\)"),
        ({"text": "a"}, ValueError, r"no 'input_ids', only \['text'\]"),
        ({"input_ids": [1, 2], "labels": [1]}, ValueError, "2 input_ids but 1 labels"),
        ({"input_ids": [1], "labels": None}, TypeError, "got None"),
    ],
)
def test_a_bad_sequence_is_named(sequence, error, message):
    with pytest.raises(error, match=f"sequence 1 .*{message}"):
        list(stoker.pack([[1], sequence], 4, pad=0))


def test_without_splitting_a_long_sequence_is_an_error():
    with pytest.raises(ValueError, match="sequence 1 has 5 tokens with its separator, and a row holds 4"):
        list(stoker.pack([[1], [1, 2, 3, 4]], 4, separator=0, split=False))


def test_it_does_not_import_torch():
    code = "import sys, stoker; list(stoker.pack([[1]], 4, pad=0)); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.foreign_resources
def test_in_transformers_documents_do_not_attend_to_each_other():
    transformers = pytest.importorskip("transformers", minversion="4.54")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, initializer_range=0.5, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    documents = [[3, 4, 5, 6], [7, 8], [9, 10, 11, 12, 13]]
    batch = torch.utils.data.default_collate(list(stoker.pack(documents, 20, separator=1, pad=0)))

    with torch.no_grad():
        packed = model(**batch, use_cache=False)
        whole = [torch.tensor([[*document, 1]]) for document in documents]
        alone = [model(tokens, labels=tokens, use_cache=False) for tokens in whole]
        unseparated = model(batch["input_ids"], use_cache=False)

    logits = torch.cat([output.logits for output in alone], dim=1)
    torch.testing.assert_close(packed.logits[:, :14], logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(unseparated.logits[:, :14], logits, atol=1e-2)
    losses = [output.loss * len(document) for output, document in zip(alone, documents, strict=True)]
    torch.testing.assert_close(packed.loss, sum(losses) / sum(map(len, documents)))
