"""What identifies code in every process and run: a user's bytecode, or a library's release."""

from __future__ import annotations

import functools
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from stoker.state.code_variables import module_name

_STANDARD = str(Path(sysconfig.get_path("stdlib")))


def name_of(definition: Any) -> str:
    return f"{module_name(definition.__module__)}.{definition.__qualname__}"


@functools.lru_cache(maxsize=1024)
def release_of(module: object) -> str | None:
    """The version and the source of an installed module. None for one of the user's own."""
    if not isinstance(module, str) or module_name(module) == "__main__":
        return None
    package = module.partition(".")[0]
    scope, top = (getattr(sys.modules.get(name), "__dict__", {}) for name in (module, package))
    file = str(scope.get("__file__") or top.get("__file__") or "")
    is_installed = "-packages/" in file or file.startswith(_STANDARD) or package == "stoker"
    if not (is_installed or package in sys.builtin_module_names):
        return None
    source = ""
    with suppress(OSError):
        source = xxh3_128_hexdigest(Path(file).read_bytes()) if file.endswith(".py") else ""
    return f"{top.get('__version__')} {source}"


def code_digest(code: CodeType) -> bytes:
    """Without its file and its line numbers, so an edit elsewhere in the file changes nothing."""
    constants = [code_digest(each) if type(each) is CodeType else _spelled(each) for each in code.co_consts]
    arguments = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    handlers = getattr(code, "co_exceptiontable", b"")
    return xxh3_128_digest(ascii((code.co_code, handlers, constants, arguments, names)).encode())


def _spelled(constant: Any) -> str:
    """A set's order differs between processes."""
    return ascii(sorted(map(ascii, constant)) if type(constant) is frozenset else constant)
