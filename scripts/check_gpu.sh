#!/usr/bin/env bash
# Runs the CUDA tests and the GPU part of the benchmark, and writes gpu-report.txt for us.
# With PYTHON set, it uses that environment, which needs: pip install -e '.[dev]'
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-.venv/bin/python}
[ -n "${PYTHON:-}" ] || scripts/setup.sh dev || exit

report() {
  echo "truestep $(git describe --always --dirty)"
  "$python" -m torch.utils.collect_env 2>/dev/null |
    grep -E '^(PyTorch version|CUDA used|OS|Python version|Is CUDA available|Nvidia driver|cuDNN version)|GPU'
  if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "PyTorch sees no CUDA GPU here, so nothing was tested."
    return 1
  fi
  local status=0
  # Both parts end within ten minutes. At its limit, pytest still reports the tests that have run.
  # A worker whose GPU context a test has ruined is replaced.
  OMP_NUM_THREADS=1 timeout --signal=INT --kill-after=15 420 "$python" -m pytest -q --tb=short \
    --numprocesses=auto --maxprocesses=8 --max-worker-restart=100 --dist=worksteal \
    tests/end_to_end/test_cuda.py || status=1
  timeout 150 "$python" -u scripts/benchmarks/speed.py built-in --device cuda --rounds 3 || status=1
  return $status
}

report 2>&1 | tee gpu-report.txt
status=$?
echo "Please send us gpu-report.txt in an issue. Its tracebacks may show paths of this machine."
exit $status
