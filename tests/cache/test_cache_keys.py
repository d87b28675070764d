"""What tells one function, and one call, from another; and how the cache follows a change."""

import argparse
import copy
import functools
import logging
import multiprocessing
import os
import sqlite3
import sys
import threading
import types
from collections import Counter

import numpy as np
import pytest
import torch
from cached_things import CHECKS, LOADERS, Pictures, Through, stored_hit
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import stoker
from stoker.cache import definitions, memo


@pytest.fixture
def unchecked(monkeypatch):
    """So that a test shows what the key does alone."""
    monkeypatch.setattr(memo.Memo, "_is_check_due", lambda *_: False)


class Scale:
    shift = 0

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.times(x) + self.shift

    def times(self, x):
        return x * self.factor


class Slotted:
    __slots__ = ("factor",)

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


class Derived(Scale):
    def __call__(self, x):
        return super().__call__(x)


def module_with(source, **variables):
    module = types.ModuleType("users_module")
    vars(module).update(variables)
    exec(source, vars(module))
    return module


def linear(weight):
    layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(weight)
    return lambda x: layer(torch.tensor([float(x)])).item()


def with_connection(n):
    connection = sqlite3.connect(":memory:")
    connection.execute(f"create table t as select {n}")
    return lambda x: x * connection.execute("select * from t").fetchone()[0]


def reading(values):
    return lambda x: x * int(values[777])


def calling(records):
    return lambda x: int(records[777](x))


def padded(n):
    return [0] * 777 + [n] + [0] * 9000


FAMILIES = {
    "code": lambda n: eval(f"lambda x: x * {n}"),
    "default": lambda n: lambda x, n=n: x * n,
    "keyword default": lambda n: lambda x, *, n=n: x * n,
    "closure": lambda n: lambda x: x * n,
    "partial": lambda n: functools.partial(lambda x, n: x * n, n=n),
    "object": Scale,
    "slots": Slotted,
    "super": Derived,
    "method": lambda n: Scale(n).times,
    "built-in method": lambda n: n.__mul__,
    "dict's method": lambda n: {5: 5 * n}.get,
    "class attribute": lambda n: type("Scale", (Scale,), {"shift": 5 * n})(0),
    "global": lambda n: module_with("f = lambda x: x * N", N=n).f,
    "helper's code": lambda n: module_with(f"g = lambda: {n}\nf = lambda x: x * g()").f,
    "comprehension": lambda n: module_with("f = lambda x: sum([N for _ in range(x)])", N=n).f,
    "other module": lambda n: module_with("f = lambda x: x * config.N", config=module_with("", N=n)).f,
    "config": lambda n: module_with("f = lambda x: x * a.b['n']", a=argparse.Namespace(b={"n": n})).f,
    "passed on": lambda n: module_with("f = lambda x: x * vars(a)['n']", a=argparse.Namespace(n=n)).f,
    "lru_cache": lambda n: functools.lru_cache(lambda x: x * n),
    "weights": linear,
    "connection": with_connection,
    "long list": lambda n: reading(padded(n)),
    "long dict": lambda n: reading(dict(enumerate(padded(n)))),
    "array": lambda n: reading(np.array(padded(n))),
    "tensor": lambda n: reading(torch.tensor(padded(n))),
    "SharedList": lambda n: reading(stoker.SharedList(padded(n))),
    "records": lambda n: calling([Scale(each) for each in padded(n)]),
}


@pytest.mark.foreign_resources
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_functions_that_differ_share_no_entry_and_equal_ones_do(cache, unchecked, family):
    assert [cache.function(FAMILIES[family](n))(5) for n in (2, 3, 2)] == [10, 15, 10]
    assert cache.stats().hits == (family != "connection")


def test_arguments_that_differ_share_no_entry(cache, unchecked):
    describe = cache.function(lambda *args, **kwargs: repr((args, kwargs)))
    values = [1, 1.0, True, "1", b"1", np.int64(1), torch.tensor(1), (1,), [1], {1}, {"1": 1}, None, -1, 0.0]
    values += [
        -0.0,
        1 << 80,
        np.ones(2),
        np.ones((1, 2)),
        np.ones(2, int),
        slice(1),
        "a\0b",
        "\ud800",
        "é" * 5000,
    ]
    calls = [((value,), {}) for value in values] + [((1, 1), {}), ((), {"a": 1}), ((), {"b": 1}), ((), {})]
    for _ in range(2):
        assert [describe(*args, **kwargs) for args, kwargs in calls] == list(map(repr, calls))
    assert cache.stats().hits == cache.stats().entries == len(calls)


def test_an_argument_that_cannot_be_a_key_is_an_error(cache, tmp_path):
    with open(__file__, "rb") as file, pytest.raises(ValueError, match="BufferedReader.*its path"):
        cache.function(lambda file: file.read())(file)


@pytest.mark.parametrize(
    "given",
    [
        str,
        bytes,
        np.str_,
        lambda path: path,
        lambda path: {"image": [str(path)]},
        lambda path: np.array([bytes(path)]),
    ],
)
def test_a_file_that_changes_is_read_again(cache, unchecked, tmp_path, given):
    path = tmp_path / "sample"
    read = cache.function(lambda _: path.read_text())
    for number, text in enumerate(["one", "two", "three"]):
        path.write_text(text)
        os.utime(path, (number, number))
        assert read(given(path)) == read(given(path)) == text
    assert cache.stats().hits == 3


def test_a_mapped_array_is_known_by_its_file(cache, unchecked, tmp_path):
    def mapped(name, value):
        array = np.memmap(tmp_path / name, np.uint8, "w+", shape=1 << 36)  # far too large to read
        array[777] = value
        return np.asarray(array)

    first, second = mapped("a", 2), mapped("b", 3)
    assert [cache.function(reading(each))(5) for each in (first, second, first[1:], first)] == [10, 15, 0, 10]
    assert cache.stats().hits == 1


def test_the_version_is_part_of_the_key(tmp_path, unchecked):
    hits = []
    for version in ("a", "b", "a", None):
        with stoker.Cache(tmp_path / "cache", version=version) as cache:
            cache.function(abs)(1)
            hits.append(cache.stats().hits)
    assert hits == [0, 0, 1, 0]


def test_what_the_function_does_not_read_is_no_part_of_its_identity(cache):
    def made(rank):
        args = argparse.Namespace(size=2, rank=rank)
        return args, cache.function(lambda x: x * args.size)

    (_, first), (args, second) = made(0), made(1)
    first(1)
    for args.step in range(10):
        second(1)
    assert cache.stats().misses == 1


class Bookkeeping(Pictures):
    """Changes itself in all the ways that datasets do."""

    total = 0

    def __init__(self):
        super().__init__()
        self.count, self.seen, self.by_index, self.visits = 0, [], Counter(), np.zeros(40)
        self.handle, self.lock, self.shared = None, threading.Lock(), multiprocessing.Value("i")

    def __getitem__(self, index):
        with self.lock, self.shared.get_lock():
            self.handle = self.handle or sqlite3.connect(":memory:", check_same_thread=False)
            self.count += 1
            Bookkeeping.total += 1
            self.seen.append(index)
            self.by_index[index] += 1
            self.visits[index] += 1
            self.shared.value += 1
            self.latest = index
        logging.getLogger("user").debug("%s", self)
        return super().__getitem__(index)


@pytest.mark.fork
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_what_the_function_changes_itself_is_no_part_of_its_identity(cache, workers):
    loader = stoker.DataLoader(cache.dataset(Bookkeeping()), 4, num_workers=workers)
    for _ in range(3):
        list(loader)
    assert (cache.stats().misses, cache.stats().entries) == (40, 40)


def test_a_tokenizer_is_followed_although_each_call_sets_its_padding(cache, unchecked):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "-": 1, "old": 2}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="-")
    texts = ["old", "new"]
    dataset = Through(lambda index: tokenizer(texts[index], padding="max_length", max_length=2), 2)
    loader = stoker.DataLoader(cache.dataset(dataset), collate_fn=lambda samples: samples[0].input_ids)
    assert list(loader) == list(loader) == [[2, 1], [0, 1]]
    assert cache.stats().hits == 2
    tokenizer.add_tokens(["new"])
    assert list(loader) == [[2, 1], [3, 1]]


def test_the_order_of_a_dict_counts_unless_it_names_a_librarys_methods(cache, unchecked):
    def hits(table):
        for each in (table, dict(reversed(table.items()))):
            before = cache.stats().hits
            cache.function(functools.partial(len, each))()
        return cache.stats().hits - before

    own, library = Scale(2), argparse.Namespace()
    assert hits({"a": 1, "b": 2}) == hits({"a": own.times, "b": own.__call__}) == 0
    assert hits({"a": library.__eq__, "b": library.__contains__}) == 1


@pytest.mark.parametrize("kind", [set, frozenset])
def test_the_order_of_a_set_inside_many_records_does_not_count(cache, unchecked, kind):
    def reading_tags(tags):
        records = [{"tags": kind(tags)} for _ in range(100)]
        return cache.function(lambda index: sorted(records[index]["tags"]))

    assert list(kind([0, 8])) != list(kind([8, 0]))
    assert [reading_tags(tags)(5) for tags in ([0, 8], [8, 0], [0, 9])] == [[0, 8], [0, 8], [0, 9]]
    assert cache.stats().hits == 1


def test_an_assignment_is_followed_at_once(cache, unchecked, caplog):
    module = module_with("f = lambda x: scale(x) + sizes[0] + N", N=0, scale=Scale(1), sizes=[0])
    function = cache.function(module.f)
    changes = [
        lambda: setattr(module, "N", 1),
        lambda: setattr(module.scale, "factor", 2),
        lambda: setattr(module.scale, "shift", 5),
        lambda: module.sizes.__setitem__(0, 7),
        lambda: setattr(module, "scale", Slotted(9)),
    ]
    for change in changes:
        stored_hit(cache, function, 3)
        change()
        assert function(3) == module.f(3)
        assert cache.stats().entries == 1
    assert "since N has changed" in caplog.text


@pytest.mark.fork
@pytest.mark.parametrize("library", LOADERS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_one_label_that_changes_between_epochs_is_followed(cache, library, workers, kind):
    labels = kind([0] * 200)
    loader = LOADERS[library](cache.dataset(Through(lambda i: int(labels[i]), 200)), 200, num_workers=workers)
    for epoch in range(3):
        labels[150] = epoch
        assert [batch.sum().item() for batch in loader] == [epoch]


@pytest.mark.fork
@pytest.mark.parametrize("library", LOADERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_change_that_cannot_be_seen_is_found_at_the_start_of_a_pass(make_cache, tmp_path, library, workers):
    cache, setting = make_cache(), tmp_path / "size"
    dataset = cache.dataset(Through(lambda index: int(setting.read_text())))
    loader = LOADERS[library](dataset, 4, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    for size in (1, 1, 2, 3, 3):
        setting.write_text(str(size))
        assert torch.cat(list(loader)).tolist() == [size] * 40
    assert (cache.stats().hits, cache.stats().entries) == (80, 40)


def test_one_hit_in_a_hundred_is_computed_again(cache, calls, monkeypatch):
    function = cache.function(lambda: calls.note() or os.environ.get("SIZE"))
    for _ in range(1 + CHECKS + 300):
        function()
    assert calls.take() == 1 + CHECKS + 3
    monkeypatch.setenv("SIZE", "2")
    assert [function() for _ in range(110)][99:] == ["2"] * 11


def test_a_difference_drops_only_that_functions_entries(cache):
    cache.function(abs)(1)
    unseeded = cache.function(lambda index: np.random.default_rng().random())
    assert len({unseeded(index % 5) for index in range(50)}) == 50
    assert stored_hit(cache, cache.function(abs), 1) == 1
    assert cache.stats().misses == 51


def test_a_cached_function_may_call_itself(cache):
    @cache.function
    def fibonacci(n):
        """Docs."""
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert (fibonacci(25), fibonacci.__name__, fibonacci.__doc__) == (75025, "fibonacci", "Docs.")
    assert cache.stats().entries == 26


def test_datasets_of_one_class_share_no_entry(cache, unchecked):
    whole = TensorDataset(torch.arange(100))
    parts = [whole, Subset(whole, range(50, 100)), Subset(whole, [7]), TensorDataset(torch.arange(1, 101))]
    parts += [ConcatDataset([parts[2], whole]), stoker.LazyDataset(list, ([(torch.tensor(9),)],))]
    assert [cache.dataset(part)[0][0].item() for part in parts] == [0, 50, 7, 1, 7, 9]


@pytest.mark.foreign_resources
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_function_that_no_later_run_can_recognise_is_pointed_out(tmp_path):
    with (
        stoker.Cache(tmp_path / "cache") as cache,
        pytest.warns(UserWarning, match="no later run.*Connection"),
    ):
        assert cache.function(with_connection(2))(5) == 10


def test_moving_a_function_within_its_file_keeps_its_entries(cache, unchecked):
    for blank_lines in (0, 3):
        cache.function(module_with("\n" * blank_lines + "def f(x): return x in {'a', 'b'}", sys=sys).f)("a")
    assert cache.stats().hits == 1


class Labelled:
    def __init__(self):
        self.labels, self.records = None, [{"label": 0} for _ in range(100)]

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if self.labels is None:
            self.labels = torch.zeros(100)
        self.records[index]["index"] = index
        return self.labels[index].item() + self.records[index]["label"]


def test_an_assignment_is_followed_where_the_function_changes_things_too(cache, unchecked):
    dataset = cache.dataset(Labelled())
    assert sum(dataset) == sum(dataset) == 0
    dataset.labels = torch.ones(100).share_memory_()
    assert sum(dataset) == 100
    dataset.records = [{"label": 1} for _ in range(100)]
    assert sum(dataset) == sum(dataset) == 200
    dataset.labels[50] = 2
    assert sum(stoker.DataLoader(dataset)) == 201


def test_a_replaced_method_is_followed(cache, unchecked):
    kind = type("Scale", (Scale,), {"times": lambda self, x: x})
    function = cache.function(kind(1))
    assert function(5) == 5
    kind.times = lambda self, x: -x
    assert function(5) == -5


def test_super_does_not_make_all_attributes_count(cache):
    function = cache.function(derived := Derived(2))
    for derived.epoch in range(3):
        function(1)
    assert cache.stats().misses == 1


def test_a_module_that_is_imported_in_the_call_counts(cache, unchecked, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for factor in (2, 30):
        (tmp_path / "late_helper.py").write_text(f"factor = {factor}")
        monkeypatch.delitem(sys.modules, "late_helper", raising=False)
        definitions.source_digest.cache_clear()  # as in a new run
        module = module_with("def f(x):\n from late_helper import factor\n return x * factor")
        assert cache.function(module.f)(1) == factor
    del sys.modules["late_helper"]


def test_ranks_share_nothing_that_depends_on_the_rank(cache, unchecked, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert cache.function(lambda: os.environ["RANK"])() == rank


def test_a_shallow_copy_of_a_dataset_has_its_own_attributes(cache):
    train = cache.dataset(Pictures(size=3))
    valid = copy.copy(train)
    valid.size = 2
    assert [len(each[0]["image"][0]) for each in (train, valid)] == [3, 2]
