"""A hit is equal to the miss, of the same type, and the caller's to change."""

import dataclasses
import datetime
import enum
import pickle
import threading
from collections import OrderedDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from cached_things import stored_hit
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import stoker

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    boxes: list
    name: str


class Split(enum.Enum):
    TRAIN = 1


def ramp(*shape):
    return torch.arange(int(np.prod(shape)), dtype=torch.float32).reshape(shape)


TENSORS = {
    "small": lambda: ramp(3),
    "large": lambda: ramp(3, 64, 64),
    "permuted": lambda: ramp(64, 64, 3).permute(2, 0, 1),
    "a row of many": lambda: ramp(100, 2000)[7],
    "expanded": lambda: ramp(1, 2000).expand(3, 2000),
    "channels last": lambda: ramp(2, 3, 32, 32).contiguous(memory_format=torch.channels_last),
    "scalar": lambda: torch.tensor(3),
    "empty": lambda: torch.empty(0, 4),
    "bfloat16": lambda: ramp(5000).bfloat16(),
    "bool": lambda: ramp(5000) > 9,
    "complex": lambda: torch.conj(ramp(5000) * 1j),
    "nan": lambda: torch.full((2000,), torch.nan),
    "sparse": lambda: torch.eye(50).to_sparse(),
    "parameter": lambda: torch.nn.Parameter(ramp(2000)),
}
OTHERS = {
    "none": lambda: None,
    "bytes": lambda: b"x" * 10_000,
    "containers": lambda: OrderedDict(a=[1, (2.0, {"x", "y", "z"})], b=Pair(True, Path("a"))),
    "objects": lambda: [Record([1], "é"), Split.TRAIN, datetime.date(2020, 1, 2), np.float32(2), range(3)],
    "tokens": lambda: [f"t{number % 7}" for number in range(500)],
}


@pytest.mark.parametrize("name", TENSORS)
def test_tensors(make_cache, name):
    cache, expected = make_cache(), TENSORS[name]()
    hit = stored_hit(cache, cache.function(TENSORS[name]))
    assert type(hit) is type(expected)
    torch.testing.assert_close(hit, expected, rtol=0, atol=0, equal_nan=True, check_stride=not hit.is_sparse)
    assert hit.is_sparse or hit.data_ptr() % 64 == 0


@pytest.mark.parametrize("name", OTHERS)
def test_other_values(cache, name):
    hit = stored_hit(cache, cache.function(OTHERS[name]))
    assert (type(hit), hit) == (type(OTHERS[name]()), OTHERS[name]())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, max_side=30)
    ),
    st.booleans(),
)
def test_arrays(array, transposed):
    array = array.T if transposed else array
    assume(pickle.loads(pickle.dumps(array.copy(), 5)).dtype == array.dtype)  # not big-endian dates
    with stoker.Cache() as cache:
        hit = stored_hit(cache, cache.function(lambda: array))
    assert (type(hit), hit.dtype, hit.shape, hit.tobytes()) == (
        np.ndarray,
        array.dtype,
        array.shape,
        array.tobytes(),
    )
    assert hit.flags.writeable


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I;16", "F", "CMYK", "palette with alpha"])
@pytest.mark.parametrize("side", [5, 101])
def test_pil_images(cache, mode, side):
    def make():
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 4), np.uint8))
        image = (
            image.quantize() if " " in mode else image.convert("RGB").convert("L" if "I" in mode else mode)
        )
        image = image.convert(mode) if "I" in mode else image
        image.info["dpi"] = (72, 72)
        return image

    hit, expected = stored_hit(cache, cache.function(make)), make()
    assert type(hit) is Image.Image
    assert hit == expected
    assert hit.convert("RGBA").tobytes() == expected.convert("RGBA").tobytes()
    hit.paste(0, (0, 0, 2, 2))


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "tiff", "webp"])
def test_an_image_that_was_only_opened(cache, tmp_path, suffix):
    path = tmp_path / f"image.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 50, 3), np.uint8)).save(path)
    hit = stored_hit(cache, cache.function(Image.open), path)
    with Image.open(path) as expected:
        assert (type(hit), hit.tobytes()) == (type(expected), expected.tobytes())
        assert hit.convert("RGB").resize((9, 9)).tobytes() == expected.convert("RGB").resize((9, 9)).tobytes()


def test_an_image_of_several_frames_keeps_them(cache, tmp_path):
    first, second = (Image.new("L", (4, 4), shade) for shade in (0, 255))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=[second])
    function = cache.function(Image.open)
    for _ in range(8):
        with function(tmp_path / "clip.gif") as clip:
            clip.seek(1)


def test_a_local_class_stays_itself(make_cache):
    @dataclasses.dataclass
    class Local:
        value: int

    cache = make_cache()
    assert type(stored_hit(cache, cache.function(lambda: Local(1)))) is Local


def test_changing_a_result_changes_no_other(make_cache):
    cache = make_cache()
    function = cache.function(lambda: {"tensor": torch.zeros(5000), "array": np.zeros(5000), "list": [0]})
    for _ in range(10):
        result = function()
        assert result["tensor"].sum() == result["array"].sum() == sum(result["list"]) == 0
        result["tensor"] += 1
        result["array"] += 1
        result["list"].append(1)
    assert cache.stats().hits == 9


def test_many_buffers_in_one_result(cache):
    hit = stored_hit(
        cache, cache.function(lambda: [np.full(1025, number, np.float32) for number in range(700)])
    )
    assert [int(array[-1]) for array in hit] == list(range(700))


def test_exceptions_are_not_stored(cache, calls):
    def flaky(path):
        calls.note()
        return Path(path).parent.joinpath("other").read_text()

    function = cache.function(flaky)
    with pytest.raises(FileNotFoundError):
        function(calls.path + "?")
    Path(calls.path).with_name("other").write_text("here")
    assert function(calls.path + "?") == "here"


def test_a_result_that_cannot_be_pickled_is_an_error(cache):
    with pytest.raises(ValueError, match="cannot be pickled"):
        cache.function(threading.Lock)()
