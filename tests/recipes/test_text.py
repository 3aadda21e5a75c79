"""Text as people have it: JSON Lines and Parquet, a tokenizer, and a loss of their own."""

import gzip
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers
from pyarrow import parquet
from torch.nn import functional

from support import assert_same_run, recipes, tiered
from truestep import Task, UsageError
from truestep.config.schema import parse_config
from truestep.data import text_files, tokenizer
from truestep.run.components import load_data

TEXTS = [f"What’s {n} plus one?\nIt is {n + 1}, said Zoë 🙂." for n in range(60)]
RECORDS = [{"id": n, "body": text, "title": "Sums"} for n, text in enumerate(TEXTS)]
GPT = ["data=text", "model=gpt", "model.width=8", "model.depth=1", "model.heads=1"]
GPT += ["data.context=8", "trainer.batch_size=8", "trainer.max_steps=4"]


def as_lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


def load(path, **keys):
    keys = {"name": "text", "path": str(path), "val_fraction": 0.0, **keys}
    return load_data(parse_config({"data": keys, "model": "gpt"}))


def tokens_of(data):
    tokens = data.splits["train"].tokens
    return (tokens if isinstance(tokens, np.ndarray) else tokens.read()).tolist()


@pytest.fixture
def pieces():
    """Train a byte-level tokenizer as GPT-2's, and save it in the folder `pieces`."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(TEXTS, 300, special_tokens=["<end>"], show_progress=False)
    backend.enable_truncation(5)
    backend.save("pieces.json")
    made = transformers.PreTrainedTokenizerFast(tokenizer_file="pieces.json", eos_token="<end>")
    made.save_pretrained("pieces")
    return made


FORMS = {
    "plain.jsonl": lambda: as_lines(RECORDS).encode(),
    "windows.json": lambda: (
        as_lines(RECORDS, ensure_ascii=False).replace("\n", "\r\n\r\n").encode("utf-8-sig")
    ),
    "wide.jsonl": lambda: as_lines(RECORDS, ensure_ascii=False).encode("utf-16"),
    "packed.jsonl.gz": lambda: gzip.compress(as_lines([*RECORDS, {"body": None}]).encode()),
    "unnamed.txt": lambda: as_lines(RECORDS).rstrip().encode(),
}


@pytest.mark.parametrize("name", [*FORMS, "table.parquet", "shard-*"])
def test_records_give_their_texts(name):
    if name in FORMS:
        Path(name).write_bytes(FORMS[name]())
    parquet.write_table(pa.Table.from_pylist(RECORDS), "table.parquet", row_group_size=7)
    Path("shard-0.jsonl").write_text(as_lines(RECORDS[:25]))
    parquet.write_table(pa.Table.from_pylist(RECORDS[25:]), "shard-1.parquet")
    data = load(name, field="body")
    characters = data.spec.encoding["characters"]
    assert "".join(characters[token] for token in tokens_of(data)) == "\n\n".join([*TEXTS, ""])


@pytest.mark.parametrize(
    ("content", "keys", "words"),
    [
        (as_lines(RECORDS), {}, "Set data.field.*id, body, title"),
        (as_lines(RECORDS), {"field": "bdy"}, "line 1 has no field 'bdy'.*Did you mean body"),
        (as_lines(RECORDS), {"field": "id"}, "line 1: id holds a int, not text"),
        ('{"text": "a"}\n\n{"text": "b', {}, "line 3 is no JSON object"),
        (json.dumps(RECORDS, indent=1), {}, "line 1 is no JSON object.*lines=True"),
        ('{"text": "a"}\n{"other": "b"}', {}, "line 2 has no field 'text'"),
        ('{"text": "abc"}', {"tokenizer": "./nowhere"}, "neither a folder with a tokenizer.json"),
    ],
)
def test_mistakes_name_their_place(content, keys, words):
    Path("bad.jsonl").write_text(content)
    with pytest.raises(UsageError, match=words):
        load("bad.jsonl", **keys)


def test_a_tokenizer_gives_its_own_ids_and_runs_once(pieces, monkeypatch):
    Path("texts.jsonl").write_text(as_lines({"text": text} for text in TEXTS))
    expected = [token for text in TEXTS for token in [*pieces.encode(text), pieces.eos_token_id]]
    data = load("texts.jsonl", tokenizer="pieces")
    assert tokens_of(data) == expected and data.spec.outputs == len(pieces)

    (cached,) = tokenizer.cache_folder().glob("*.npy")
    with monkeypatch.context() as patch:
        patch.delattr(tokenizer.Tokenizer, "_write")
        assert (
            tokens_of(load(shutil.copy("texts.jsonl", "moved.jsonl"), tokenizer="pieces"))
            == expected
        )
    cached.write_bytes(cached.read_bytes()[:-10])
    assert tokens_of(load("texts.jsonl", tokenizer="pieces")) == expected
    Path("texts.jsonl").write_text(as_lines({"text": text} for text in TEXTS[::-1]))
    assert tokens_of(load("texts.jsonl", tokenizer="pieces"))[:9] == pieces.encode(TEXTS[-1])[:9]


def test_a_long_text_is_cut_where_no_token_spans(pieces, monkeypatch):
    for module in (text_files, tokenizer):
        monkeypatch.setattr(module, "BLOCK", 100)
    parts = ["said", " one", "  ", "\n", "?\n\n", " Zoë", " plus", "’s", " 12"]
    text = "".join(random.Random(0).choices(parts, k=5000))
    Path("long.txt").write_bytes(text.replace("\n", "\r\n").encode())
    assert tokens_of(load("long.txt", tokenizer="pieces")) == pieces.encode(text)


@pytest.mark.slow
def test_a_run_keeps_its_tokenizer(pieces, train, resume, at_step, cli):
    Path("texts.jsonl").write_text(as_lines(RECORDS))
    words = [*GPT, "data.path=texts.jsonl", "data.field=body", "data.tokenizer=pieces"]
    run = train(*words, report=True)
    assert "Tokenized texts.jsonl" in run.output
    at_step(2)
    stopped = train(*words, expect=75)
    shutil.rmtree("pieces"), shutil.rmtree(tokenizer.cache_folder())
    assert_same_run(resume(stopped), run)
    cli("predict", run.path, "What’s 3 plus", "--out", "more.txt", "--length", "5")
    assert Path("more.txt").read_text().startswith("What’s 3 plus")
    assert "test/perplexity" in cli("evaluate", run.path, "--data", "texts.jsonl")


def test_json_lines_are_a_table_as_its_csv_is(train):
    rows = [(n % 7 / 2 if n % 9 else "NA", "abc"[n % 3], n % 5 > 1, n * n % 3) for n in range(80)]
    names = ["size", "kind", "flag", "y"]
    records = [dict(zip(names, row, strict=True)) | {"extra": {"a": 1}} for row in rows]
    del records[9]["size"]
    Path("rows.jsonl").write_text(as_lines(records))
    Path("rows.csv").write_text("\n".join(",".join(map(str, row)) for row in [names, *rows]))
    words = ["data=csv", "data.target=y", "trainer.epochs=1", "model.width=4"]
    first, second = (train(*words, f"data.path=rows.{suffix}") for suffix in ("jsonl", "csv"))
    assert first.lines == second.lines


class Gathering(Task):
    """It knows no label to ignore."""

    def loss(self, outputs, batch):
        return -outputs[0].log_softmax(-1).gather(-1, batch.targets[..., None])

    def weight(self, batch):
        return batch.targets.numel()


class OfOneLength(recipes.Decoder):
    def forward(self, idx, targets=None):
        assert idx.shape[1] == 8
        return super().forward(idx, targets)


USERS = {
    "its own ignore_index": ["model._target_=support.recipes.Decoder", "task=model_loss"],
    "a task": ["model._target_=support.recipes.Decoder", f"task._target_={__name__}.Gathering"],
    "one length": [f"model._target_={__name__}.OfOneLength", "task=model_loss"],
}


@pytest.mark.parametrize("user", tiered(USERS, quick=["its own ignore_index"]))
@pytest.mark.parametrize("paths", tiered(["a.txt", "[a.txt,b.txt]"], quick=["a.txt"]))
def test_a_users_loss_never_meets_padding_that_it_does_not_know(train, user, paths):
    texts = {name: "".join(random.Random(name).choices("abcdefghijk", k=430)) for name in "ab"}
    for name, text in texts.items():
        Path(f"{name}.txt").write_text(text)
    words = ["data=text", f"data.path={paths}", "data.context=8", "trainer.max_steps=2"]
    run = train(*words, *USERS[user], "trainer.batch_size=8")
    (model := recipes.Decoder()).load_state_dict(run.weights)
    losses = []
    for text in (text for name, text in texts.items() if f"{name}.txt" in paths):
        ids = torch.tensor([ord(character) - ord("a") for character in text[387:]])
        for x, y in zip(ids[:-1].split(8), ids[1:].split(8), strict=True):
            losses += functional.cross_entropy(model(x[None])[0][0], y, reduction="none").tolist()
    assert run.summary["last"]["val/loss"] == pytest.approx(np.mean(losses), rel=1e-6)
    assert {one["status"] for one in run.summary["guarantees"].values()} == {"verified"}
