import importlib
import re
import subprocess
import sys
from importlib import metadata

import pytest
from accelerate_runs import make_accelerator
from lightning_runs import Module, make_trainer
from transformers_runs import StokerTrainer

import stoker
from stoker.integrations import OLDEST
from stoker.integrations.accelerate import prepare
from stoker.integrations.lightning import StokerCallback

pytestmark = pytest.mark.foreign_resources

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
    (info := tmp_path / f"{package}-0.9.0rc1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 0.9.0rc1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=f"{package} {OLDEST[package]} or later, and 0.9.0rc1"):
        import_anew(module, monkeypatch)


def test_the_extras_ask_for_the_same_versions():
    floors = re.findall(
        r"^(accelerate|lightning|transformers)>=([\d.]+)", "\n".join(metadata.requires("stoker")), re.M
    )
    assert set(floors) == {*OLDEST.items(), ("accelerate", "1.3")}  # which the Trainer itself needs


@pytest.mark.parametrize(
    ("owner", "name", "construct"),
    [
        ("lightning.pytorch.loops.fit_loop._FitLoop", "_load_combined_loader_states", StokerCallback),
        ("transformers.Trainer", "_save_rng_state", StokerTrainer),
        ("accelerate.data_loader.DataLoaderAdapter", "_update_state_dict", StokerTrainer),
        (
            "accelerate.data_loader.DataLoaderAdapter",
            "_update_state_dict",
            lambda: prepare(make_accelerator(), stoker.DataLoader(range(2))),
        ),
        (
            "lightning.pytorch.trainer.connectors.data_connector._DataConnector",
            "_prepare_dataloader",
            StokerCallback,
        ),
        (
            "lightning.pytorch.loops.training_epoch_loop._TrainingEpochLoop",
            "_should_accumulate",
            lambda: make_trainer().fit(Module(), stoker.DataLoader(range(2))),
        ),
    ],
)
def test_a_version_without_a_private_name_is_refused(monkeypatch, owner, name, construct):
    monkeypatch.delattr(f"{owner}.{name}")
    with pytest.raises(ImportError, match=rf"does not support .* \d+\.\d+.*{name}"):
        construct()


def test_an_unknown_integration_is_an_attribute_error():
    with pytest.raises(AttributeError, match="keras"):
        _ = stoker.integrations.keras
