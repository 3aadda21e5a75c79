"""These need a GPU, and the last ones two."""

from pathlib import Path

import pytest
import torch

import support.research  # noqa: F401
from support import (
    TINY,
    Run,
    assert_same_run,
    largest_difference,
    on_ranks,
    own,
    parity,
    parts,
    steps,
)
from support.engine import trainer_for
from support.working_gpu import _ends_a_worker_whose_gpu_is_ruined  # noqa: F401

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]
EXACT = ("device=cuda", "trainer.deterministic=true")


@pytest.mark.parametrize("precision", ["fp32", "amp", "fp16"])
def test_the_spiral_trains(train, precision):
    summary = train("device=cuda", f"precision={precision}", report=True).summary
    assert summary["device"] == "cuda" and summary["last"]["val/accuracy"] >= 0.98


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd"])
def test_fused_optimizers_agree_with_the_cpu(train, optimizer):
    common = (*TINY, f"optimizer={optimizer}", "task.class_weights=balanced")
    on_gpu = train(*common, *EXACT)
    assert on_gpu.checkpoint()["optimizer_state_dict"]["param_groups"][0]["fused"]
    assert largest_difference(on_gpu.weights, train(*common).weights) < 1e-4


@pytest.mark.parametrize("precision", ["fp32", "amp", "fp16"])
def test_a_resume_is_bit_identical(train, resume, at_step, precision):
    common = (
        *own("data", "Noisy"),
        "data.num_workers=2",
        "model.dropout=0.3",
        "model.norm=batch",
        *EXACT,
    )
    common += (
        f"precision={precision}",
        "trainer.ema_decay=0.9",
        "trainer.batch_size=8",
        "trainer.epochs=3",
    )
    at_step(8)
    assert_same_run(resume(train(*common, expect=75)), train(*common))


# These keep tensors on the CPU, as their reference loops do, or have no deterministic kernel.
FOR_THE_CPU = (
    *("CTCLoss", "speech_recognition", "soft_labels_in_the_built_in", "table_cached"),
    *("time_series_quantiles", "teacher_kept_out", "distillation_from_a_teacher"),
    "function_that_ignores_label_zero",
)


@pytest.mark.parametrize(
    "name", [name for name in parity.CASES if not name.startswith(FOR_THE_CPU)]
)
def test_own_code_ends_as_in_a_reference_loop(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for the reference loop
    exact = {"device": "cuda", "trainer.deterministic": True}
    whole = parity.fit(name, "whole", exact)
    parity.assert_parity(whole, name, "cuda")
    assert not whole.summary["warnings"]
    assert parity.fit(name, "resumed", exact, stop_at=4).summary["status"] == "interrupted"
    assert_same_run(parity.fit(name, "resumed", exact), whole)


@pytest.mark.parametrize("name", steps.WITH_REFERENCE)
def test_research_steps_end_as_in_a_reference_loop(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for the reference loop
    run = steps.fit(name, "run", {"device": "cuda", "trainer.deterministic": True})
    steps.assert_parity(run, name, "cuda")


@pytest.mark.parametrize("name", [*steps.WITH_REFERENCE, "gpt", "corpus_score"])
@pytest.mark.parametrize("virtual_ranks", [None, 4])
def test_research_steps_resume_bit_identically(name, virtual_ranks):
    settings = {"device": "cuda", "trainer.deterministic": True, "precision": "fp16"}
    settings |= {"trainer.virtual_ranks": virtual_ranks, "trainer.micro_batch_size": 2}
    whole = steps.fit(name, "whole", settings)
    assert whole.summary["status"] == "finished"
    assert steps.fit(name, "stopped", settings, stop_at=4).summary["status"] == "interrupted"
    assert_same_run(steps.fit(name, "stopped", settings), whole)


def test_an_update_waits_for_the_gpu_once():
    data = torch.randn(64, 3), torch.randint(0, 2, (64,))
    trainer = trainer_for(
        parts.plain(3, 2),
        data,
        {"optimizer": "adamw", "trainer.micro_batch_size": 16},
        device="cuda",
    )
    trainer.update()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            trainer.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_nccl_is_the_same_experiment(train, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    common = (*TINY, *EXACT, "optimizer=sgd", "model.norm=batch")
    modes = ("ddp", "zero", "fsdp")
    statuses, output = on_ranks(
        ranks, [(*common, f"distributed={m}", f"hydra.run.dir={m}") for m in modes]
    )
    assert statuses == [[0] * 3] * ranks, output
    for mode in modes:  # with BatchNorm too, since it is synchronised
        assert largest_difference(Run(Path(mode)).weights, train(*common).weights) < 1e-4


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_virtual_ranks_give_the_same_bits_on_one_gpu_and_on_two(train, precision):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    common = (*TINY, *EXACT, "model.norm=batch", "model.dropout=0.2", "trainer.virtual_ranks=4")
    common += (f"precision={precision}",)
    modes = ("ddp", "zero")
    statuses, output = on_ranks(
        2, [(*common, f"distributed={m}", f"hydra.run.dir={m}") for m in modes]
    )
    assert statuses == [[0] * 2] * 2, output
    alone = train(*common)
    for run in (Run(Path(mode)) for mode in modes):
        assert largest_difference(run.weights, alone.weights) == 0 and run.lines == alone.lines
