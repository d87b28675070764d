"""The image example, on folders as people have them."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"
GOOD = {
    "cats/plain.jpg": "RGB",
    "cats/LOUD.JPG": "RGB",
    "cats/grey.png": "L",
    "cats/more/nested.jpeg": "RGB",
    "chiens âgés/à la plage.png": "RGBA",
    "chiens âgés/palette.gif": "P",
    "chiens âgés/print.jpg": "CMYK",
}
BAD = ["cats/[bold]empty:smile:.jpg", "cats/gone.jpg", "cats/truncated.jpg", "chiens âgés/text é.jpg"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("train_images")


@pytest.fixture
def messy(tmp_path):
    rng = np.random.default_rng(0)
    for name, mode in (GOOD | {".thumbnails/a.jpg": "RGB", "cats/.cache/b.jpg": "RGB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (60, 80, 3), np.uint8)).convert(mode).save(tmp_path / name)
    empty, gone, truncated, text = (tmp_path / name for name in BAD)
    empty.touch()
    gone.symlink_to(tmp_path / "nowhere")
    whole = (tmp_path / "cats/plain.jpg").read_bytes()
    truncated.write_bytes(whole[: len(whole) // 2])
    text.write_text("not an image")
    for ignored in ("cats/._plain.jpg", "cats/.DS_Store", "cats/notes.txt", "README"):
        (tmp_path / ignored).write_text("ignored")
    (tmp_path / "no images").mkdir()
    return tmp_path


def skipped_names(output):
    return re.findall(r"^  (.+?\.jpg): \S", output, re.MULTILINE)


def test_the_default_run_learns_and_gives_equal_losses(tmp_path):
    command = [sys.executable, EXAMPLES / "train_images.py", "--epochs", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert "All 62 losses are equal." in done.stdout
    assert skipped_names(done.stdout) == ["retina/cut short.jpg", "retina/empty.jpg", "retina/not found.jpg"]
    torch_first, first, torch_last, last = map(float, re.findall(r"\d\.\d{6}", done.stdout))
    assert (first, last) == (torch_first, torch_last)
    assert last < first
    assert re.search(r"second epoch on .* \d+\.\dx .*\n.*overall .* \d+\.\dx", done.stdout)
    assert "50% hit rate (962 hits, 962 misses)" in done.stdout


@pytest.mark.parametrize(("batch_size", "steps"), [(1, 2 * len(GOOD)), (64, 2)])
def test_a_messy_folder_trains_and_lists_what_was_skipped(example, messy, capsys, batch_size, steps):
    assert example.main([str(messy), "--epochs", "2", "--batch-size", str(batch_size)]) == 0
    output = capsys.readouterr().out
    assert "11 image files in 2 classes" in output
    assert skipped_names(output) == BAD
    assert f"All {steps} losses are equal." in output
    assert f"({len(GOOD)} hits, {len(GOOD)} misses)" in output


def test_one_epoch_shows_no_gain_for_later_ones(example, messy, capsys):
    assert example.main([str(messy), "--epochs", "1"]) == 0
    output = capsys.readouterr().out
    assert "first epoch" in output
    assert "second epoch" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8_is_listed(example, messy, capsys):
    (messy / "cats" / os.fsdecode(b"caf\xe9.jpg")).touch()
    assert example.main([str(messy), "--epochs", "1"]) == 0
    assert "cats/caf\\udce9.jpg" in skipped_names(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "does not exist"),
        (["photos"], "is not a folder"),
        (["photos/.DS_Store"], "has no images in subfolders"),
        (["photos/loose.jpg", "photos/cats/notes.txt"], "has no images in subfolders"),
        (["photos/cats/empty.jpg"], "could be read"),
    ],
)
def test_an_unusable_folder_gets_a_one_line_error(example, tmp_path, capsys, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert example.main([str(tmp_path / "photos"), "--epochs", "1"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert str(tmp_path / "photos") in line
