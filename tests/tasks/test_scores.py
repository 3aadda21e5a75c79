import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn
from torch import nn
from torch.nn import functional

from support import make_npz, own, parts
from support.engine import trainer_for
from truestep.engine.evaluation import Totals, finalise
from truestep.errors import UsageError
from truestep.task import Batch
from truestep.tasks.classification import Classification
from truestep.tasks.regression import Regression


def scores(task, outputs, targets, cuts):
    """As ranks that each see two batches would find them. A rank may have nothing."""
    tallies = []
    for rank in torch.arange(len(targets)).tensor_split(cuts):
        tallies.append(Totals())
        for ids in filter(len, rank.tensor_split(2)):
            tallies[-1].add(task, None, outputs[ids], Batch(None, targets[ids], ids))
    return finalise(task, tallies, "val", in_detail=True)


def test_five_rows_in_batches_of_four_with_only_the_last_right(train):
    x, y = np.tile(np.float32([1, 0]), (5, 1)), np.array([1, 1, 1, 1, 0])
    np.savez("data.npz", x_train=x, y_train=y, x_val=x, y_val=y)
    sizes = ("trainer.batch_size=4", "trainer.eval_batch_size=4", "trainer.max_steps=1")
    run = train("data=npz", "data.path=data.npz", *own("model", "Echo"), *sizes)
    assert run.summary["last"]["val/accuracy"] == 0.2


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("cuts", [[], [7, 7, 40]])
def test_classification_matches_scikit_learn(classes, cuts):
    torch.manual_seed(0)
    labels = torch.randint(0, classes, (101,))
    logits = torch.randn(101, classes) + functional.one_hot(labels)
    logits[50:70] = logits[:20]  # ties
    labels[[3, 90]] = -100
    weights = [float(n + 1) for n in range(classes)]
    found = scores(Classification(weights, label_smoothing=0.2), logits, labels, cuts)

    kept = labels >= 0
    y, chances, guesses = labels[kept], logits[kept].double().softmax(1), logits[kept].argmax(1)
    assert found.metrics == pytest.approx(
        {
            "val/loss": functional.cross_entropy(logits, labels, torch.tensor(weights)).item(),
            "val/accuracy": sklearn.accuracy_score(y, guesses),
            "val/f1": sklearn.f1_score(y, guesses, average="macro"),
            "val/auroc": sklearn.roc_auc_score(
                y, chances[:, 1] if classes == 2 else chances, multi_class="ovr"
            ),
        }
    )
    assert found.details["confusion"] == sklearn.confusion_matrix(y, guesses).tolist()


def test_the_training_loss_is_pytorchs_mean():
    logits, labels, weights = (
        torch.randn(9, 3),
        torch.tensor([0, 1, 2, 7, 1, 1, 7, 0, 2]),
        [1.0, 3.0, 0.5],
    )
    task, batch = Classification(weights, 0.1, ignore_index=7), Batch(None, labels, torch.arange(9))
    expected = functional.cross_entropy(
        logits, labels, torch.tensor(weights), ignore_index=7, label_smoothing=0.1
    )
    torch.testing.assert_close(task.loss(logits, batch) / task.weight(batch), expected)


def test_balanced_weights_are_scikit_learns(train):
    from sklearn.utils import compute_class_weight

    data, arrays = make_npz("data.npz")
    run = train(*data, "task.class_weights=balanced", "trainer.max_steps=1")
    expected = compute_class_weight("balanced", classes=np.arange(3), y=arrays["y_train"].numpy())
    assert run.checkpoint()["task_settings"]["class_weights"] == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["mse", "l1"])
@pytest.mark.parametrize("cuts", [[], [3, 3, 20]])
def test_regression_is_in_the_targets_units(loss, cuts):
    targets = 1e4 + torch.randn(41, 1)
    outputs = targets[:, 0] + torch.randn(41) / 3
    found = scores(Regression(loss, mean=5.0, std=20.0), outputs, targets, cuts).metrics
    actual, predicted = targets.double() * 20 + 5, outputs.double() * 20 + 5
    assert found == pytest.approx(
        {
            "val/loss": getattr(functional, f"{loss}_loss")(outputs, targets[:, 0]).item(),
            "val/rmse": sklearn.root_mean_squared_error(actual, predicted),
            "val/mae": sklearn.mean_absolute_error(actual, predicted),
            "val/r2": sklearn.r2_score(actual, predicted),
        }
    )


@pytest.mark.parametrize(
    ("task", "outputs", "targets"),
    [
        (Regression(), (4, 3), (4,)),
        (Regression(), (4, 1), (4, 3)),
        (Classification(), (4, 3), (4, 3)),
        (Classification(), (4,), (4,)),
    ],
)
def test_nothing_broadcasts(task, outputs, targets):
    with pytest.raises(UsageError, match="have shape"):
        task.loss(torch.zeros(outputs), Batch(None, torch.zeros(targets), torch.arange(4)))


@pytest.mark.parametrize(
    "loss", [parts.absolute_error, nn.L1Loss(), nn.L1Loss(reduction="sum"), functional.l1_loss]
)
def test_a_plain_loss_is_that_of_the_whole_batch(loss):
    model, x, y = nn.Linear(2, 1), torch.randn(11, 2), torch.randn(11)
    trainer = trainer_for(model, (x, y), {"trainer.micro_batch_size": 4}, task=loss)
    expected = loss(model(x)[:, 0], y).mean().item()
    trainer.update()
    assert trainer.history.loss_sum == pytest.approx(expected)


@pytest.mark.parametrize("ema", ["null", "0.9"])
def test_logged_scores_are_those_of_the_saved_weights(train, ema):
    data, arrays = make_npz("data.npz")
    model = own("model", "plain", dropout=0.5, batch_norm=True)
    run = train(
        *data,
        *model,
        "optimizer.lr=0.1",
        "trainer.batch_size=8",
        f"trainer.ema_decay={ema}",
        "precision=bf16",
    )
    assert run.summary["best"]["val/loss"] == min(run.logged("val/loss"))
    assert run.summary["best"]["step"] == run.checkpoint("best")["step"] < run.summary["step"]
    reference = parts.plain(5, 3, batch_norm=True).eval()
    reference.load_state_dict(
        run.checkpoint("best")["model_state_dict" if ema == "null" else "ema_state_dict"]
    )
    for split, logged in (("val", run.summary["best"]), ("test", run.summary["test"])):
        loss = functional.cross_entropy(reference(arrays[f"x_{split}"]), arrays[f"y_{split}"])
        assert logged[f"{split}/loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize(("outputs", "names"), [(1, {"loss", "rmse", "mae", "r2"}), (2, {"loss"})])
def test_a_plain_loss_keeps_the_built_in_metrics_where_they_fit(outputs, names):
    def loss(predicted, targets):
        return (predicted.reshape(len(targets), -1)[:, 0] - targets).square()

    trainer = trainer_for(
        nn.Linear(2, outputs),
        (torch.randn(9, 2), torch.randn(9)),
        {},
        task=lambda p, t: loss(p, t.flatten()),
    )
    assert set(trainer.validation.score(trainer.progress).metrics) == {
        f"val/{name}" for name in names
    }
