"""The manual's recipes run."""

import shutil

import pytest

from support.manual import LIBRARIES_PAGE, run_code


@pytest.mark.foreign_resources
@pytest.mark.filterwarnings("error::UserWarning:__main__")
def test_the_recipes_run(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    run_code(LIBRARIES_PAGE)
