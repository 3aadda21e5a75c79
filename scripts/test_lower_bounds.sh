#!/usr/bin/env bash
# Runs the quick tier with every direct dependency but torch at the lowest version that
# pyproject.toml allows. It installs those into .venv-lowest, and needs Python 3.11.
# Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=.venv-lowest/bin/python
[ -x $python ] || "${PYTHON:-python3}" -m venv .venv-lowest

$python - >.venv-lowest/constraints.txt <<'END'
import pathlib, re, tomllib

project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]
extras = [one for name in ("tensorboard", "onnx", "bitsandbytes") for one in project["optional-dependencies"][name]]
for requirement in [*project["dependencies"], *extras]:
    name, lowest = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    if name != "torch":
        print(f"{name}=={lowest}")
END
grep '^torch==' scripts/requirements.txt | cut -d' ' -f1 >>.venv-lowest/constraints.txt
$python -m pip install --quiet --disable-pip-version-check \
  --constraint .venv-lowest/constraints.txt --editable '.[dev]'
# The tests read wandb's offline files back with the pinned version's own reader.
scripts/setup.sh dev
WANDB_READER=$(.venv/bin/python -c 'import wandb.util; print(wandb.util.get_core_path())')
export WANDB_READER
OMP_WAIT_POLICY=PASSIVE exec $python -m pytest --dist=worksteal --numprocesses=2 -m "not slow" "$@"
