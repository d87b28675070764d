#!/usr/bin/env bash
# Installs the wheel in dist/, and then the last commit by its git URL, each into a new virtualenv outside
# the checkout, and runs the image example and the commands there.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

check() {
  echo "== $2"
  mkdir "$scratch/$1"
  cd "$scratch/$1"
  "${PYTHON:-python3}" -m venv venv
  venv/bin/pip install --quiet --constraint "$root/constraints.txt" "${@:2}"
  cp "$root"/examples/{train_images,image_folder}.py .
  cat >data.py <<'PYTHON'
import torch

import stoker


def loader(**options):
    dataset = torch.utils.data.TensorDataset(torch.arange(2000))
    return stoker.DataLoader(dataset, batch_size=20, shuffle=True, num_workers=2, **options)
PYTHON
  venv/bin/python -c 'import importlib.resources as r; assert (r.files("stoker") / "py.typed").is_file()'
  venv/bin/python train_images.py
  venv/bin/python -c 'import data; list(data.loader(monitor="logs"))'
  venv/bin/stoker report logs
  test -s logs/report.html
  venv/bin/stoker verify data.py:loader
  venv/bin/python -m stoker profile data.py:loader --budget 10
}

wheels=("$root"/dist/stoker-*.whl)
check wheel "${wheels[-1]}[examples,report]"
check git "git+file://$root" matplotlib pillow scikit-image
echo "Both installations work."
