"""An exception arrives at its batch's position, as its own type, whatever that type is like."""

import builtins
import dataclasses
import errno
import json
import subprocess
import threading

import numpy as np
import pytest

from support import faults
from support.faults import ALWAYS, BAD, BATCH, LENGTH, Fault, Faulty, FaultyBatches
from support.matrix import sampled
from support.torch_oracle import drain, same_as_torch


class TwoArguments(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path}: {code}")
        self.path, self.code = path, code


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock, self.code = threading.Lock(), 7


class Unprintable(Exception):
    def __str__(self):
        raise ValueError("no text")


class OwnNew(ValueError, OSError):
    def __new__(cls, first, second):
        return OSError.__new__(cls)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Base(BaseException):
    pass


def local_error():
    class Local(LookupError):
        pass

    return Local("local")


ERRORS = {
    "two arguments": lambda: TwoArguments("a.jpg", code=7),
    "KeyError": lambda: KeyError("label"),
    "OSError": lambda: FileNotFoundError(errno.ENOENT, "No such file", "a.jpg"),
    "unicode": lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
    "json": lambda: json.JSONDecodeError("Expecting value", "", 0),
    "subprocess": lambda: subprocess.CalledProcessError(7, ["ffmpeg"]),
    "SyntaxError": lambda: SyntaxError("broken PNG file"),
    "ImportError": lambda: ModuleNotFoundError("no cv2", name="cv2"),
    "MemoryError": MemoryError,
    "unpicklable": HoldsALock,
    "unprintable": Unprintable,
    "own __new__": lambda: OwnNew(1, 2),
    "frozen": lambda: Frozen(7),
    "local class": local_error,
}
if hasattr(builtins, "ExceptionGroup"):
    ERRORS["group"] = lambda: builtins.ExceptionGroup("two", [KeyError("a"), OSError(5, "b")])


class Raising(Faulty):
    def __init__(self, make_error):
        super().__init__(noise=False)
        self.make_error = make_error

    def __getitem__(self, index):
        if index == BAD:
            raise self.make_error()
        return super().__getitem__(index)


def shown(error):
    text = "" if isinstance(error, Unprintable) and type(error) is Unprintable else str(error)
    return text + "".join(getattr(error, "__notes__", ()))


def catch_and_go_on(dataset, **options):
    with faults.loader(dataset, **options) as loader:
        batches = iter(loader)
        for _ in range(BAD // BATCH):
            next(batches)
        with pytest.raises(BaseException) as caught:
            next(batches)
        assert len(list(batches)) == LENGTH // BATCH - BAD // BATCH - 1
        assert next(batches, None) is None
    return caught.value


def assert_like(error, original):
    assert type(error).__name__ == type(original).__name__
    assert isinstance(error, LookupError if type(original).__name__ == "Local" else type(original))
    for name in ("code", "path", "errno", "name", "returncode", "reason"):
        assert getattr(error, name, None) == getattr(original, name, None)
    assert list(map(type, getattr(error, "exceptions", ()))) == list(
        map(type, getattr(original, "exceptions", ()))
    )


@pytest.mark.parametrize("name", ERRORS)
def test_from_a_process(name):
    error = catch_and_go_on(Raising(ERRORS[name]))
    assert_like(error, ERRORS[name]())
    assert f"index {BAD}" in str(error)
    assert "Traceback (most recent call last):\n" in str(error)
    assert "in __getitem__" in str(error)


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"executor": "thread"}], ids=["inline", "thread"])
@pytest.mark.parametrize("name", ERRORS)
def test_in_the_trainers_process_it_is_the_very_object(name, options):
    original = ERRORS[name]()
    assert catch_and_go_on(Raising(lambda: original), **options) is original
    assert f"index {BAD}" in shown(original)


@pytest.mark.parametrize("name", ERRORS)
def test_listed_saved_and_raised_past_max_errors(name):
    options = {"num_workers": 0, "on_error": "skip"}
    with faults.loader(Raising(ERRORS[name]), **options) as loader:
        batches = iter(loader)
        for _ in range(BAD // BATCH + 1):
            next(batches)
        assert_like(loader.errors[0].error, ERRORS[name]())
        state = json.loads(json.dumps(loader.state_dict()))
    with faults.loader(Raising(ERRORS[name]), **options) as loader:
        loader.load_state_dict(state)
        list(loader)
        assert [bad.index for bad in loader.errors] == [BAD]
    error = catch_and_go_on(Raising(ERRORS[name]), max_errors=0, **options)
    assert_like(error, ERRORS[name]())
    assert "max_errors=0" in str(error)


@sampled(
    kind=[Base, KeyboardInterrupt, GeneratorExit],
    executor=["process", "thread"],
    on_error=["raise", "skip"],
    concurrency=[1, 4],
)
def test_a_base_exception_is_never_a_bad_sample(kind, executor, on_error, concurrency):
    error = catch_and_go_on(Raising(kind), executor=executor, on_error=on_error, concurrency=concurrency)
    assert type(error) is kind
    assert f"index {BAD}" in shown(error)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_index_is_found_behind_getitems(tmp_path, workers):
    error = catch_and_go_on(FaultyBatches(Fault(tmp_path, "raise", times=ALWAYS)), num_workers=workers)
    assert f"index {BAD}" in str(error)


def test_a_streams_error_names_the_index(tmp_path):
    found = faults.run(faults.FaultyStream(Fault(tmp_path, "raise")))
    assert type(found[BAD // BATCH]) is faults.Injected
    assert f"index {BAD}" in str(found[BAD // BATCH])


class FailsToLoad:
    def __reduce__(self):
        return faults.strike, ("raise",)


@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [(threading.Lock, TypeError, "pickling"), (FailsToLoad, faults.Injected, "unpickled")],
)
def test_a_result_that_cannot_travel(make, kind, text):
    error = catch_and_go_on(
        Faulty(), batch_transform=lambda batch: make() if BAD in batch["index"] else batch
    )
    assert type(error) is kind
    assert text in shown(error)


class DrawsInBatches:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitems__(self, indices):
        noise = self.rng.random(len(indices)).tolist()
        if 5 in indices:
            raise OSError("corrupt")
        return noise


@pytest.mark.parametrize("workers", [0, 1])
def test_finding_the_bad_index_does_not_move_a_private_generator(workers):
    def run(loader_class):
        first, _, last = drain(loader_class(DrawsInBatches(), 4, num_workers=workers))
        return first, last

    same_as_torch(run)
