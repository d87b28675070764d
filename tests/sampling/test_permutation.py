import hashlib
import math
import pickle
from collections import Counter

import numpy as np
import pytest

from stoker.sampling.permutation import Identity, Permutation, fold_key, permute_each, shapes

WORD = 2**64


def whole(order):
    return order.take(np.arange(order.size))


def many(size, count, positions=None):
    """A row for each of `count` consecutive keys, in one vectorised call."""
    positions = np.array(range(size) if positions is None else positions, dtype=np.uint64)
    keys = np.array([fold_key(7, key) for key in range(count)], dtype=np.uint64).repeat(len(positions))
    values = permute_each(np.tile(positions, count), shapes([size]).repeat(len(keys), axis=1), keys)
    return values.astype(np.int64).reshape(count, -1)


def assert_uniform(counts, freedom=None):
    """Pearson's statistic is within five deviations, on either side: too even is not random either."""
    counts = np.asarray(counts).ravel()
    freedom = freedom or counts.size - 1
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


def table(rows, columns, size):
    return np.bincount((rows * size + columns).ravel(), minlength=size * size).reshape(size, size)


def documented(size, key, position):
    """The algorithm as docs/format.md gives it, in Python's own integers."""
    text = ",".join(f"{part:x}" for part in key).encode()
    folded = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
    first, second = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

    def draw(counter):
        z = (folded + (counter + 1) * 0x9E3779B97F4A7C15) % WORD
        z = (z ^ z >> 30) * first % WORD
        z = (z ^ z >> 27) * second % WORD
        return z ^ z >> 31

    if size <= 64:
        return sum(draw(other) < draw(position) for other in range(size))
    b = math.isqrt(size - 1) + 1
    b += b % 2
    a = -(-size // b)
    while True:
        left, right = divmod(position, b)
        for number in range(8):
            z = (right ^ draw(number)) * first % WORD
            z = (z ^ z >> 32) * second % WORD
            left, right, a, b = right, (left + ((z >> 32) * a >> 32)) % a, b, a
        position = left * b + right
        if position < size:
            return position


def test_every_size_is_a_bijection():
    for size in [*range(300), 4095, 4096, 4097, 65537]:
        values = whole(Permutation(size, size, -1))
        assert values.dtype == np.int64
        assert np.array_equal(np.sort(values), np.arange(size))


@pytest.mark.parametrize("size", [1, 2, 64, 65, 73, 1000, 10**9 + 7, 2**61 + 1, 2**62])
@pytest.mark.parametrize("key", [(), (0, 0), (-5, 2**200)])
def test_follows_the_documented_algorithm(size, key):
    positions = [size - 1, *range(0, size, max(size // 70, 1))]
    expected = [documented(size, key, position) for position in positions]
    order = Permutation(size, *key)
    assert order.take(np.array(positions)).tolist() == expected
    assert order.take(np.array(positions[:1])).tolist() == expected[:1]


@pytest.mark.parametrize(
    ("size", "key", "first"),
    [
        (10, (0, 0), [3, 2, 4, 1, 5, 8, 6, 7, 0, 9]),
        (64, (1, 2), [11, 3, 46, 28, 19, 23, 47, 27]),
        (65, (1, 2), [27, 30, 60, 32, 6, 0, 47, 12]),
        (10**9, (42, 7), [949600071, 465115074, 634332284, 976569574, 21164799]),
        (2**62, (-1, 2**70), [1959332885886547086, 370413441075494423]),
    ],
)
def test_stored_format_is_unchanged(size, key, first):
    assert Permutation(size, *key).take(np.arange(len(first))).tolist() == first


def test_permuting_with_many_keys_at_once_agrees():
    for size in (1, 5, 64, 65, 101):
        assert many(size, 9).tolist() == [whole(Permutation(size, 7, key)).tolist() for key in range(9)]


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_all_orders_of_a_tiny_size_are_equally_likely(size):
    counts = Counter(map(tuple, many(size, 20_000).tolist()))
    assert len(counts) == math.factorial(size)
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("size", [7, 33, 65, 73, 81, 101, 257])
def test_positions_neighbours_and_consecutive_keys_are_uniform(size):
    rows = many(size, 4000)
    assert_uniform(table(np.arange(size), rows, size), size * (size - 1))
    assert_uniform(table(rows[:, :-1], rows[:, 1:], size)[~np.eye(size, dtype=bool)])
    assert_uniform(table(rows[::2], rows[1::2], size))


@pytest.mark.parametrize("other", [1, 10, 11])
def test_cells_of_one_row_or_column_of_the_smallest_grid_are_independent(other):
    rows = many(65, 100_000, [0, other])
    assert_uniform(np.bincount((rows[:, 0] - rows[:, 1]) % 65)[1:])


@pytest.mark.parametrize("size", [70, 81, 100, 121, 128])
def test_odd_and_even_permutations_are_equally_likely(size):
    inversions = [np.triu(row[:, None] > row).sum() for row in many(size, 600)]
    assert_uniform(np.bincount(np.array(inversions) % 2, minlength=2))


@pytest.mark.parametrize("size", [10**9 + 7, 3 * 2**60 + 1, 2**62])
def test_high_and_low_digits_of_a_huge_order_are_uniform(size):
    values = Permutation(size, 3).take(np.arange(100_000))
    assert len(np.unique(values)) == len(values)
    for digits in (values // -(-size // 32), values % 32):
        assert_uniform(table(digits[::2], digits[1::2], 32))


def test_keys_do_not_run_together():
    keys = [(), (0,), (0, 0), (1, 0), (0, 1), (-1,), (1,), (WORD - 1,), (WORD,), (17,), (1, 1), (10**5000,)]
    assert len({tuple(whole(Permutation(30, *key))) for key in keys}) == len(keys)
    assert np.array_equal(whole(Permutation(30, np.int32(4))), whole(Permutation(30, 4)))


@pytest.mark.parametrize("order", [Identity(100), Permutation(10, 1), Permutation(101, 1)])
def test_take_checks_its_positions_and_leaves_them_alone(order):
    positions = np.arange(order.size)
    values = order.take(positions)
    assert np.array_equal(positions, np.arange(order.size))
    assert not np.shares_memory(positions, values)
    assert np.array_equal(whole(pickle.loads(pickle.dumps(order))), values)
    assert order.take(positions[:0]).tolist() == []
    for outside in (-1, order.size):
        with pytest.raises(IndexError, match=f"position {outside} is outside"):
            order.take(np.array([0, outside]))


@pytest.mark.parametrize("kind", [Identity, Permutation])
@pytest.mark.parametrize("size", [-1, 2**62 + 1])
def test_sizes_out_of_range_are_refused(kind, size):
    with pytest.raises(ValueError, match="between 0 and"):
        kind(size)
