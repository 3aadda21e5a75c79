"""An IterableDataset trains on the same examples in the same updates, however it is run."""

import json
import random
import re
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import truestep
from support import Run, assert_same_run, largest_difference, on_ranks, parity, streams
from truestep.config.schema import parse_config
from truestep.data.samplers import Replaying
from truestep.data.streams.splits import size_of
from truestep.errors import UsageError
from truestep.run.components import load_data
from truestep.run.loaders import training_sampler

SMALL = ("model.width=4", "trainer.batch_size=8", "trainer.checks=false", "data.classes=3")


def stream(kind, **arguments):
    added = [f"+data.{key}={value}" for key, value in arguments.items()]
    return "data._target_=support.streams.with_val", f"+data.kind={kind}", *added, *SMALL


def configure(**arguments):
    data = {"_target_": "support.streams.with_val", "kind": "Sized", "classes": 3, **arguments}
    return parse_config({"data": data, "trainer": {"batch_size": 8, "max_steps": 50}})


def content(batch):
    return batch.seed, batch.ids.tolist(), batch.examples.fetch(batch.ids, 0).inputs.tolist()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def noting(file):
    return "task._target_=support.streams.Noting", f"+task.file={Path(file).absolute()}"


def test_a_stream_gives_what_a_plain_loop_over_it_does(train):
    run = train(*stream("CarriesOver"), *noting("seen"), "trainer.max_steps=12")
    source = streams.CarriesOver()
    loader = torch.utils.data.DataLoader(source, 8)
    plain = [x[:, 0].int().tolist() for _ in range(3) for x, _ in loader]
    assert streams.noted("seen") == plain and run.lines[-1]["epoch"] == 3


@pytest.mark.parametrize(
    ("kind", "arguments", "step", "way"),
    [
        ("Buffered", {}, 9, "a resume replays the current epoch"),
        ("Buffered", {}, 6, "a resume replays the current epoch"),  # at an epoch's end
        ("CarriesOver", {}, 9, "a resume replays"),
        ("Endless", {}, 9, "a resume replays"),
        ("Exact", {"size": 50}, 9, "uses its own state"),
        ("Exact", {"size": 48}, 6, "uses its own state"),
        ("Lossy", {}, 9, "its own state was seen to be inexact"),
        ("Lossy", {"start": 300}, 41, "uses its own state"),  # only the resume sees the loss
    ],
)
def test_a_resume_loses_and_repeats_nothing(kind, arguments, step, way):
    config = configure(kind=kind, **arguments)
    data = load_data(config)
    whole, resumed = training_sampler(config, data), training_sampler(config, data)
    batches = list(islice(whole, step + 8))
    for batch in batches[:step]:
        whole.advance(batch.stream_state)
    torch.save(whole.state_dict(), "state.pt")
    resumed.load_state_dict(torch.load("state.pt"))
    following = (batch for batch in resumed if not isinstance(batch, Replaying))
    assert list(map(content, islice(following, 8))) == list(map(content, batches[step:]))
    assert way in " ".join(data.notes)
    assert isinstance(next(iter(resumed)), Replaying) == (kind != "Exact")


@pytest.mark.parametrize(
    ("kind", "arguments", "workers"), [("Buffered", {}, 0), slow("Exact", {"size": 50}, 2)]
)
def test_a_resumed_run_is_bit_identical(train, resume, at_step, kind, arguments, workers):
    common = (*stream(kind, **arguments), "trainer.max_steps=17", "model.dropout=0.2")
    whole = train(*common)
    at_step(9)
    resumed = resume(train(*common, expect=75), f"data.num_workers={workers}")
    assert_same_run(resumed, whole)
    assert "a resume" in whole.output and not whole.summary["warnings"]
    assert ("Replaying the stream" in resumed.output) == (kind != "Exact")


@pytest.mark.slow
def test_an_exact_state_spares_the_replay(train, resume, at_step):
    at_step(100)
    stopped = train(*stream("Exact"), "trainer.max_steps=101", expect=75)
    streams.READS.clear()
    resume(stopped)
    assert not [number for number in streams.READS if 100 < number < 800] and 800 in streams.READS


@pytest.mark.slow
def test_a_signal_during_a_replay_is_heeded(train, resume, at_step, monkeypatch):
    common = (*stream("Endless"), "trainer.max_steps=60")
    at_step(50)
    stopped, item = train(*common, expect=75), streams.item

    def stop_on_the_way(number):
        if len(streams.READS) == 250:
            parity.StopAt(0).on_update(0)
        return item(number)

    streams.READS.clear()
    monkeypatch.setattr(streams, "item", stop_on_the_way)
    assert resume(stopped, expect=75).summary["step"] == 50 and len(streams.READS) < 500
    monkeypatch.setattr(streams, "item", item)
    assert_same_run(resume(stopped), train(*common))


@pytest.mark.parametrize("workers", [0, slow(1)])
def test_a_stream_that_has_changed_behind_its_start_is_refused(train, resume, at_step, workers):
    numbers = list(map(str, range(200)))
    Path("numbers.txt").write_text(" ".join(numbers))
    at_step(15)
    stopped = train(*stream("FromFile"), "trainer.max_steps=20", expect=75)
    Path("numbers.txt").write_text(" ".join(numbers[:100] + numbers[101:]))
    refused = resume(stopped, f"data.num_workers={workers}", expect=2)
    assert "stream has changed" in refused.output and stopped.checkpoint()["step"] == 15


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"kind": "Unseeded"}, "(Unseeded) is not repeatable"),
        ({"kind": "Once"}, "(Once) is not repeatable"),
        ({"kind": "SeededWhenBuilt"}, "built a second time"),
        ({"kind": "OnlyInWorkers"}, "get_worker_info() is None"),
        ({"val": "EndlessWithLength"}, "a length of 40, but no end"),
        ({"size": 0}, "The train stream is empty"),
        ({"val": "Endless"}, "no end within 2,000 examples"),
        ({"test_fraction": 0.1}, "Nothing is cut from a stream"),
    ],
)
def test_a_stream_that_cannot_be_used_is_named(monkeypatch, arguments, words):
    monkeypatch.setattr("truestep.data.streams.checks.LONGEST_HELD_OUT", 2000)
    with pytest.raises(UsageError, match=re.escape(words)):
        load_data(configure(**arguments))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        slow(stream("Misstated", length=0), "needs trainer.max_steps"),
        (stream("Buffered"), "needs trainer.max_steps"),
        ((*stream("Sized"), "data.sampler=balanced"), "aren't read for a stream"),
    ],
)
def test_what_a_stream_cannot_do_is_named(refused, overrides, words):
    assert words in refused(*overrides)


@pytest.mark.parametrize(("length", "given"), [(5, "more"), (13, "more"), (50, "42 examples")])
def test_a_wrong_length_is_named_once_and_held_out_streams_are_counted(caplog, length, given):
    config = configure(kind="Misstated", val="Misstated", length=length)
    data = load_data(config)
    list(islice(training_sampler(config, data), 14))  # over two epochs
    assert caplog.text.count(f"length is {length}, but it gave {given}") == 1
    assert size_of(data.splits["val"]) == 42


def test_streams_that_share_an_open_file_are_refused():
    Path("numbers.txt").write_text("\n".join(map(str, range(99))))
    with Path("numbers.txt").open() as file, pytest.raises(UsageError, match="moves the train"):
        truestep.fit(nn.Linear(2, 3), streams.OpenFile(file), streams.OpenFile(file))


@pytest.mark.slow
@pytest.mark.parametrize("shuffles_first", [True, False])
def test_a_held_out_set_that_set_epoch_would_move_is_refused(shuffles_first):
    import datasets

    rows = {"x": [[n / 99, 1.0] for n in range(99)], "label": [n % 3 for n in range(99)]}
    whole = datasets.Dataset.from_dict(rows).to_iterable_dataset().with_format("torch")
    whole = whole.shuffle(seed=0, buffer_size=30) if shuffles_first else whole
    rest = whole.skip(20).shuffle(seed=0, buffer_size=30)
    settings = {"trainer.max_steps": 1, "trainer.checks": False, "report": False}
    refusal = pytest.raises(truestep.UsageError, match=r"(?s)before shuffle\(\).*moving_split")
    with refusal if shuffles_first else nullcontext():
        result = truestep.fit(nn.Linear(2, 3), rest, whole.take(20), settings=settings)
        assert not Run(result.folder).summary["warnings"]


@pytest.mark.slow
def test_a_stream_with_a_length_has_epochs_and_held_out_streams_are_scored_exactly(cli):
    model, val = nn.Linear(2, 3), streams.FromFile()
    Path("numbers.txt").write_text(" ".join(map(str, range(21))))
    settings = {"report": True, "trainer.eval_batch_size": 4, "device": "cpu"}
    result = truestep.fit(
        model, streams.Sized(), val, val, epochs=2, batch_size=8, settings=settings
    )
    x, y = torch.utils.data.default_collate(list(val))
    loss = functional.cross_entropy(model(x), y).item()
    assert result.history[-1]["step"] == 12 and result.test["test/loss"] == pytest.approx(loss)
    assert truestep.load(result.folder, model).evaluate(val)["test/loss"] == pytest.approx(loss)
    doctors = cli("doctor", *stream("Sized"), "trainer.max_steps=50", "optimizer.lr=1e-3")
    assert "no fault" in doctors


@pytest.mark.slow
def test_a_packed_stream_of_datasets_stopped_five_times_on_changing_ranks(
    train, resume, monkeypatch
):
    generator, tokens = random.Random(0), iter(range(10**6))
    for shard in range(3):
        rows = [{"ids": [next(tokens) for _ in range(generator.randint(1, 6))]} for _ in range(30)]
        Path(f"{shard}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(Path("cache").absolute()))
    common = ("data._target_=support.streams.packed", f"+data.folder={Path.cwd()}", *SMALL)
    common += ("trainer.batch_size=7", "trainer.max_steps=40", "optimizer=sgd", "device=cpu")
    whole = train(*common, *noting("whole"))
    monkeypatch.setenv("STOP_AT", "3 11 17 26 33")
    run = train(*common, *noting("stopped"), "data.num_workers=2", expect=75)
    again = f"resume={run.path}"
    assert (
        on_ranks(2, [[again, "data.num_workers=0"], [again, "data.num_workers=3"]])[0]
        == [[75] * 2] * 2
    )
    resume(run, "trainer.micro_batch_size=3", expect=75)
    drifting = [*stream("Drifting"), "trainer.max_steps=45", "device=cpu"]
    statuses, output = on_ranks(3, [[again, "data.num_workers=1"], [again], drifting])
    assert [own[:2] for own in statuses] == [[75, 0]] * 3 and all(own[2] for own in statuses)
    assert "By update 40, the train stream has given rank 1 other examples" in output

    updates = streams.noted("whole")
    assert streams.noted("stopped") == updates and len(updates) == 40
    assert largest_difference(run.weights, whole.weights) < 1e-5
    first_epoch = np.concatenate(updates[:15])
    assert len(set(first_epoch)) == len(first_epoch) and (np.diff(first_epoch) < 0).any()
    assert Run(whole.path).lines[-1]["epoch"] >= 2


class Ready(torch.utils.data.IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


@pytest.mark.parametrize(
    ("kind", "shape"), [(torch.as_tensor, (20, 16)), (np.asarray, (20, 16)), (np.asarray, (20,))]
)
def test_items_that_look_like_ready_batches_are_pointed_out(capsys, kind, shape):
    x = torch.randn(*shape, 4)
    settings = {"trainer.max_steps": 2, "report": False}
    truestep.fit(nn.Linear(4, 1), Ready(kind(x), kind(x[..., :1])), settings=settings)
    said = "".join(capsys.readouterr())
    assert ("([16, 4], [16, 1]) is one example" in said) == ("ready batch" in said)
    assert ("ready batch" in said) == (len(shape) == 2)
