import logging

import pytest
import torch

from support import TINY
from truestep.engine import precision
from truestep.utils import devices

CPU = torch.device("cpu")


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_cuda_then_mps_then_cpu(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: bool(mps))
    monkeypatch.setattr(torch.mps, "device_count", lambda: mps)
    assert devices.choose_device("auto").type == chosen


def test_a_missing_device_is_refused(refused):
    assert "device=cuda:99" in refused("device=cuda:99")


@pytest.mark.parametrize(
    ("capability", "chosen"), [((9, 0), "bf16"), ((7, 5), "fp16"), ((6, 1), "fp32")]
)
def test_amp_on_cuda(monkeypatch, capability, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert precision.fastest_format(torch.device("cuda")) == chosen


def test_amp_falls_back_with_a_notice(monkeypatch, caplog):
    monkeypatch.setattr(precision, "_cpu_has_bf16", lambda: False)
    with caplog.at_level(logging.INFO):
        assert precision.PrecisionConfig(name="amp").build(CPU).name == "fp32"
    assert len(caplog.messages) == 1 and "is fp32 here" in caplog.text


def test_switches_are_set_for_the_run_and_put_back(train):
    def switches():
        cudnn = torch.backends.cudnn
        return torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, cudnn.benchmark

    before = switches(), torch.get_num_threads(), torch.get_rng_state().tolist()
    with devices.global_switches(CPU, deterministic=True):
        assert switches() == (True, True, False)
    assert "2 threads" in train(*TINY, "trainer.deterministic=true", "trainer.threads=2").output
    assert (switches(), torch.get_num_threads(), torch.get_rng_state().tolist()) == before
