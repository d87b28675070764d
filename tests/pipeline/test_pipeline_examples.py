import doctest
import runpy
from pathlib import Path

import pytest

from stoker.pipeline import api


def main_of(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))["main"]


@pytest.mark.parametrize("arguments", [[], ["--width", "3", "--step", "10"]])
def test_time_correlation(arguments, capsys):
    main_of("time_correlation.py")(arguments)
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0], lines[-1]) == ("lag 0: 1.0000", "Equal to the plain loop's result.")


def test_pack_tokens(tmp_path, capsys):
    (text := tmp_path / "é b.txt").write_bytes(b"\xff\xfe one\n\n" + "long é ".encode() * 300)
    for arguments in ([], [str(text), "--length", "7"]):
        main_of("pack_tokens.py")(arguments)
        assert "Equal to the unbroken run." in capsys.readouterr().out


@pytest.mark.parametrize("name", ["time_correlation.py", "pack_tokens.py"])
def test_a_missing_file_is_named(name, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main_of(name)([str(tmp_path / "absent")])
    assert "absent" in capsys.readouterr().err


def test_the_examples_in_the_docstrings():
    failed, attempted = doctest.testmod(api)
    assert attempted and not failed
