import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, environment


@pytest.mark.timeout(600)
def test_all_works_on_a_second_device_with_and_without_float64(tmp_path):
    file = Path(__file__).with_name("on_standin.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}/a", file]
    result = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
