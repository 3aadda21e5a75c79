"""Runs on_standin.py in a process of its own, because a device can't be unregistered."""

from pathlib import Path

import pytest
import torch

from support import environment, finish, tiered
from support.forked import Forked


@pytest.mark.skipif(torch.__version__ < "2.10", reason="a device in Python needs torch 2.10")
@pytest.mark.parametrize("tier", tiered(["not slow", "slow"], quick=["not slow"]))
def test_all_works_on_a_second_device_with_and_without_float64(tmp_path, tier):
    file = Path(__file__).with_name("on_standin.py")
    arguments = ["-q", "--tb=short", f"--basetemp={tmp_path}/inner", "-m", tier, str(file)]
    result = finish(Forked(pytest.main, arguments, env=environment()), timeout=280)
    assert result.status == 0, result.output
