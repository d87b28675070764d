"""These tests run in .venv-libraries. An environment without those libraries passes the folder by."""

import os
from importlib.util import find_spec

if find_spec("timm"):
    # Both are read at import, and keep the libraries off the network.
    os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1")
else:
    collect_ignore_glob = ["*"]
