import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import ROOT, environment


@pytest.mark.skipif(torch.__version__ < "2.10", reason="a device in Python needs torch 2.10")
@pytest.mark.timeout(600)
def test_all_works_on_a_second_device_with_and_without_float64(tmp_path):
    file = Path(__file__).with_name("on_standin.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}/a", file]
    result = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
