import pickle
import signal
import subprocess
import sys

import pytest
import torch
from torch.utils.data import TensorDataset

import truestep
from support import Run, assert_same_run, largest_difference, parts

QUIET = {"report": False, "device": "cpu"}


def fit(**arguments):
    torch.manual_seed(0)
    x, model = torch.randn(60, 3), parts.plain(3, 2, dropout=0.2, batch_norm=True)
    arguments = {"epochs": 4, "batch_size": 8, "settings": QUIET} | arguments
    return model, truestep.fit(model, TensorDataset(x, (x[:, 0] > 0).long()), **arguments)


def test_the_public_surface():
    assert truestep.__all__ == ["Batch", "Observer", "Result", "Task", "UsageError", "fit", "load"]
    assert all(getattr(truestep, name).__name__ == name for name in truestep.__all__)
    program = (
        "import sys; from truestep import fit; print({'hydra', 'omegaconf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_model_comes_back_with_the_best_weights_and_nothing_attached():
    model, result = fit(lr=0.3)
    run = Run(result.folder)
    assert (result.status, result.best, result.test) == (
        "finished",
        run.summary["best"],
        run.summary["test"],
    )
    assert largest_difference(model.state_dict(), run.checkpoint("best")["model_state_dict"]) == 0
    assert b"truestep" not in pickle.dumps(model)
    assert [line["step"] for line in result.history] == run.logged("step")


def test_the_same_call_resumes(cli):
    class Stopper(truestep.Observer):
        def on_update(self, step):
            if step == 9:
                signal.raise_signal(signal.SIGINT)

    assert fit(folder="run", observers=[Stopper()])[1].status == "interrupted"
    assert "Call it again" in cli("train", "resume=run", expect=2)
    resumed, unbroken, again = fit(folder="run"), fit(), fit(folder="run")
    assert_same_run(Run(resumed[1].folder), Run(unbroken[1].folder))
    assert largest_difference(again[0].state_dict(), unbroken[0].state_dict()) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"settings": {"trainer.clip": 1}}, "Did you mean trainer.clip_norm"),
        ({"settings": {"model.width": 3}}, "model.width has no meaning here"),
        ({"settings": {"trainer.epochs": 3}}, "given both"),
        ({"lr": -1}, "at least 0"),
        ({"val": iter([1])}, "map-style Dataset"),
    ],
)
def test_mistakes(arguments, words):
    with pytest.raises(truestep.UsageError, match=words):
        fit(**arguments)
