import importlib
import re
import subprocess
import sys
from importlib import metadata

import pytest

import stoker
from stoker.integrations import OLDEST

NEEDS = [
    ("lightning", "lightning", "lightning"),
    ("fabric", "lightning", "lightning"),
    ("accelerate", "accelerate", "accelerate"),
    ("transformers", "transformers", "transformers"),
    ("transformers", "accelerate", "transformers"),
]


def import_anew(module, monkeypatch):
    monkeypatch.delitem(sys.modules, f"stoker.integrations.{module}", raising=False)
    importlib.import_module(f"stoker.integrations.{module}")


def test_stoker_imports_no_framework():
    code = (
        "import sys, stoker; stoker.integrations; list(stoker.DataLoader(range(2))); "
        "print(*{'lightning', 'accelerate', 'transformers', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize(("module", "package", "extra"), NEEDS)
def test_a_missing_framework_names_the_extra(monkeypatch, module, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'{package}, which is not installed.*"stoker\[{extra}\]"'):
        import_anew(module, monkeypatch)


@pytest.mark.parametrize(("module", "package", "extra"), NEEDS)
def test_an_old_framework_names_both_versions(monkeypatch, tmp_path, module, package, extra):
    (info := tmp_path / f"{package}-1.9.0rc1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.9.0rc1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=f"{package} {OLDEST[package]} or later, and 1.9.0rc1"):
        import_anew(module, monkeypatch)


def test_the_extras_ask_for_the_same_versions():
    floors = re.findall(
        r"^(accelerate|lightning|transformers)>=([\d.]+)", "\n".join(metadata.requires("stoker")), re.M
    )
    assert set(floors) == set(OLDEST.items())


def test_an_unknown_integration_is_an_attribute_error():
    with pytest.raises(AttributeError, match="keras"):
        _ = stoker.integrations.keras
