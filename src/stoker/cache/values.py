"""A result as an entry's data, and back: the transport's pickle, followed by its large buffers."""

from __future__ import annotations

import pickle
import struct
import sys
from functools import partial
from typing import Any

import numpy as np

from stoker.cache.table import ALIGNMENT
from stoker.state.code_variables import module_name
from stoker.transport import codec, names
from stoker.transport.names import Peer

_LENGTH = struct.Struct("<Q")
_IMAGE_FIELDS = {"im", "_im", "mode", "_mode", "_size", "readonly", "_readonly", "pyaccess", "_exif"}
# The classes of a script or a function, as this process last returned them. A copy from a pickle would be
# another type than the miss had. So until a process has computed such a result, it gets misses.
_classes: dict[tuple[bytes, str, str], type] = {}


class NotWhole(Exception):
    """The value's pickle would lose a part of it, so it is computed each time."""


class _Pickler(codec.Pickler):
    """Also takes a PIL image's pixels as a buffer, and a local class by name."""

    def __init__(self, scope: bytes, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scope = scope

    def reducer_override(self, value: Any) -> Any:
        if value is _class_named or value is _image:
            return NotImplemented
        if isinstance(value, type) and not names.can_import(value, Peer.REMOTE):
            name = (self._scope, module_name(value.__module__), value.__qualname__)
            _classes[name] = value
            return _class_named, name
        image = getattr(sys.modules.get("PIL.Image"), "Image", None)
        if image and isinstance(value, image) and getattr(value, "is_animated", False):
            raise NotWhole
        if type(value) is image:
            pixels = pickle.PickleBuffer(value.tobytes())
            attributes = {name: item for name, item in vars(value).items() if name not in _IMAGE_FIELDS}
            palette = value.palette and (value.getpalette(value.palette.mode), value.palette.mode)
            return _image, (value.mode, value.size, pixels, palette, attributes | {"palette": None})
        return super().reducer_override(value)


def encode(value: Any, scope: bytes) -> list[Any]:
    """Flat buffers, some of them views of the value. `scope` tells its local classes from others'."""
    body, forms, buffers, _ = codec.encode(value, np.asarray, Peer.REMOTE, partial(_Pickler, scope))
    large = [each.raw() for each in buffers if type(each) is not bytearray]
    # A small buffer stands in the pickle, and a large one's size.
    listed = [each if type(each) is bytearray else len(each.raw()) for each in buffers]
    head = pickle.dumps((body, forms, listed), 5)
    parts: list[Any] = [_LENGTH.pack(len(head)) + head]
    for buffer in large:
        parts += [bytes(-len(parts[-1]) % ALIGNMENT), buffer]
    return parts


def decode(data: memoryview) -> Any:
    """The value. Its large tensors and arrays are views of `data`."""
    end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    body, forms, buffers = pickle.loads(data[_LENGTH.size : end])
    for number, size in enumerate(buffers):
        if type(size) is int:
            start = end + -end % ALIGNMENT
            buffers[number] = data[start : (end := start + size)]
    return codec.decode(codec.Packed(body, forms, buffers, 0))


def _class_named(*name: Any) -> type:
    return _classes[name]


def _image(mode: str, size: tuple[int, int], pixels: Any, palette: Any, attributes: dict[str, Any]) -> Any:
    from PIL import Image

    image = Image.new(mode, size, None)  # not filled first
    vars(image).update(attributes)
    image.frombytes(pixels)
    if palette:
        image.putpalette(*palette)
    return image
