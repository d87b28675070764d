"""These tests run in .venv-libraries. An environment without those libraries passes the folder by."""

import os
from importlib.util import find_spec

import pytest

if find_spec("timm"):
    # Both are read at import, and keep the libraries off the network.
    os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1")
else:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with a small dataset in each library's format."""
    import library_files

    library_files.write_all(folder := tmp_path_factory.mktemp("files"))
    return folder
