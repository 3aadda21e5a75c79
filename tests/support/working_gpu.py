"""Keeps one device-side assert from failing every later test of the same process."""

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def _ends_a_worker_whose_gpu_is_ruined():
    """pytest-xdist has reported the test by then, and gives the remaining ones to a new worker."""
    yield
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise
