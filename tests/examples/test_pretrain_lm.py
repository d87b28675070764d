"""The pre-training example: two ranks, a kill, then three."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stoker

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("pretrain_lm")


def test_three_ranks_go_on_where_two_were_killed(tmp_path):
    command = [sys.executable, EXAMPLES / "pretrain_lm.py", "--steps", "60"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110, check=False)
    assert done.returncode == 0, done.stderr
    before, after = done.stdout.split("killed with SIGKILL\n")
    assert re.match(r"2 ranks on \w+, from step 0\n", before)
    assert re.match(r"3 ranks on \w+, from step [345]0\n", after)
    assert "No row was lost or repeated: each of the 60 steps" in after
    losses = list(map(float, re.findall(r"loss (\S+)", done.stdout)))
    assert losses[-1] < losses[0] / 2
    assert not list(tmp_path.iterdir())


def test_the_model_keeps_documents_apart(example):
    torch.manual_seed(0)
    model = example.LanguageModel()

    def loss(*documents):
        rows = list(stoker.pack(documents, example.LENGTH, separator=example.END))
        return model(**torch.utils.data.default_collate(rows)) * sum(map(len, documents))

    torch.testing.assert_close(loss(b"first", b"the second"), loss(b"first") + loss(b"the second"))


def test_missing_files_get_a_one_line_error(example, tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*nothing here"):
        example.main([str(tmp_path / "nothing here" / "*.jsonl")])
