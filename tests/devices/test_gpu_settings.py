"""What a GPU would meet, as far as a CPU can show it."""

import shutil
import subprocess
import sys
import weakref
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from support import ROOT, environment
from support.engine import trainer_for
from truestep.distributed.process_group import ProcessGroup
from truestep.errors import UsageError
from truestep.models.batch_norm import synchronise
from truestep.utils import devices


class NormThenRelu(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def test_only_pytorchs_own_batch_norm_is_synchronised():
    shared, hooked = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    hooked.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    model = nn.Sequential(shared, NormThenRelu(3), hooked, nn.Sequential(shared)).eval()
    x, layers, weights = torch.randn(5, 3), list(model.modules()), list(model.parameters())
    expected = model(x)
    with ExitStack() as undo:
        assert synchronise(model, undo) == ["1", "2"]
        assert type(model[0]) is nn.SyncBatchNorm and model[3][0] is model[0]
        assert model(x).equal(expected)
        assert list(map(id, model.parameters())) == list(map(id, weights))
    assert list(model.modules()) == layers


def test_tf32_is_switched_in_the_way_that_the_user_began(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with ExitStack() as undo:
        devices.allow_tf32(False, undo)
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == "tf32"


def test_a_gpu_that_cannot_be_used_is_named(monkeypatch, caplog, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "NVIDIA_DEVICE", tmp_path)
    monkeypatch.setattr(devices, "_best_device_type", lambda _: "cpu")
    assert devices.choose_device("auto").type == "cpu" and "has an NVIDIA GPU" in caplog.text

    answers = {"device_count": 1, "get_arch_list": ["sm_75", "sm_90a", "compute_120"]}
    answers |= {"get_device_capability": (7, 0), "get_device_name": "V100"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(UsageError, match=r"no kernels for the V100 .* https://pytorch"):
        devices.choose_device("cuda")


def test_a_micro_batch_that_ran_out_of_memory_is_freed_before_the_next_try():
    held, were_freed = [], []

    class Greedy(nn.Linear):
        def forward(self, x):
            outputs = super().forward(x)
            if armed and len(x) > 4:
                held.append(weakref.ref(outputs))
                raise torch.OutOfMemoryError("out of memory")
            were_freed.extend(reference() is None for reference in held)
            return outputs

    armed = False
    settings = {"trainer.micro_batch_size": "auto", "trainer.batch_size": 8}
    trainer = trainer_for(Greedy(3, 1), (torch.randn(8, 3), torch.randn(8, 1)), settings)
    armed = True
    trainer.update()
    assert were_freed == [True, True]


def test_nodes_that_cannot_reach_each_other_are_told_of_the_interface(monkeypatch):
    def refuse(*_):
        raise RuntimeError("Gloo connectFullMesh failed: Connection refused, remote=[127.0.1.1]")

    monkeypatch.setattr(ProcessGroup, "_init_group", refuse)
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError) as raised:
        ProcessGroup.__new__(ProcessGroup).join("cpu", settings=None)
    assert "GLOO_SOCKET_IFNAME" in raised.value.__notes__[0]


RUINING_TESTS = """
import torch
from support.working_gpu import _ends_a_worker_whose_gpu_is_ruined

torch.cuda.synchronize = lambda: None

def fail():
    raise RuntimeError("CUDA error: device-side assert triggered")

def test_that_ruins():
    torch.cuda.synchronize = fail
    fail()

def test_that_follows():
    torch.cuda.synchronize()
"""


@pytest.mark.slow
def test_a_device_side_assert_hides_no_other_result():
    Path("test_ruining.py").write_text(RUINING_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "--numprocesses=1", "test_ruining.py"]
    output = subprocess.run(command, env=environment(), capture_output=True, text=True).stdout
    assert "1 passed" in output and "device-side assert triggered" in output, output


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run all CUDA tests")
def test_the_gpu_check_says_what_to_send_and_fails_without_a_gpu():
    Path("scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/check_gpu.sh", "scripts")
    result = subprocess.run([script], env=environment(PYTHON=sys.executable), capture_output=True)
    report = Path("gpu-report.txt").read_text()
    assert result.returncode == 1 and b"send us gpu-report.txt" in result.stdout
    assert "nothing was tested" in report and f"PyTorch version: {torch.__version__}" in report
