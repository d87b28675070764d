"""What identifies code in every process and run: a user's bytecode, or a library's release."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from stoker.cache.uses import imports_in
from stoker.checks import group_rank
from stoker.state.bytecode import names_in
from stoker.state.code_variables import module_name

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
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
    if not _is_installed(package, file):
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


def surroundings_of(function: FunctionType) -> list[object]:
    """What a user's function reaches by no variable: the code that it imports as it runs, and the rank."""
    code, own = function.__code__, str(function.__globals__.get("__package__")).partition(".")[0]
    found: list[object] = [source_digest(package or own) for package in imports_in(code)]
    found += [os.environ.get(name) for name in _RANK_VARIABLES if name in code.co_consts]
    return [*found, group_rank()] if "get_rank" in names_in(code) else found


def _spelled(constant: Any) -> str:
    """A set's order differs between processes."""
    return ascii(sorted(map(ascii, constant)) if type(constant) is frozenset else constant)


@functools.lru_cache(maxsize=256)
def source_digest(package: str) -> bytes:
    """Of the files of a user's module or package, which is not imported for this. Empty for a library."""
    spec = None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package)
    if spec is None or _is_installed(package, spec.origin or str(spec.submodule_search_locations)):
        return b""
    files = [Path(spec.origin)] if spec.origin else []
    folders = list(map(Path, spec.submodule_search_locations or ()))
    while folders:
        inside = sorted(folders.pop().iterdir())
        files += [path for path in inside if path.suffix == ".py"]
        folders += [path for path in inside if (path / "__init__.py").is_file() and not path.is_symlink()]
    return xxh3_128_digest(b"".join(xxh3_128_digest(path.read_bytes()) for path in files if path.is_file()))


def _is_installed(package: str, file: str) -> bool:
    is_given = package == "stoker" or package in sys.builtin_module_names or file == "frozen"
    return is_given or "-packages/" in file or file.startswith(_STANDARD)
