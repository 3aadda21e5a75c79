import json
import math
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from support import assert_same_run, largest_difference
from truestep.config.schema import parse_config
from truestep.data import encodings
from truestep.data.spec import DataRequest, DataSpec
from truestep.data.tokens import decode_continuation, read_new_text
from truestep.data.windows import Windows
from truestep.errors import UsageError
from truestep.models.gpt import GPT, GPTConfig
from truestep.storage.migrate import reading_rules

TEXT = "the <b>quick</b> brown fox jumps over the lazy dög.\n" * 40
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю.\n"
SMALL = (
    "data=text",
    "model=gpt",
    "model.depth=1",
    "model.width=32",
    "data.context=16",
    "trainer.batch_size=16",
)


def test_evaluation_scores_every_token_but_the_first_once():
    windows = Windows(np.arange(23), 5)
    batch = windows.fetch(torch.arange(len(windows)), 0)
    counted = batch.targets != -100
    assert batch.targets[counted].tolist() == list(range(1, 23))
    assert torch.equal(batch.inputs[counted] + 1, batch.targets[counted])


def test_training_windows_are_full_and_move():
    windows = Windows(np.arange(23), 5, moving=True)
    batches = [windows.fetch(torch.arange(len(windows)), seed) for seed in range(5)]
    assert all(torch.equal(batch.inputs + 1, batch.targets) for batch in batches)
    assert {int(batch.inputs[0, 0]) for batch in batches} == set(range(5))


@pytest.mark.slow
def test_a_character_model_learns_reports_and_continues(train, cli, refused):
    Path("text.txt").write_text(
        unicodedata.normalize("NFD", TEXT), encoding="utf-16", newline="\r\n"
    )
    run = train(
        *SMALL, "data.path=text.txt", "optimizer=muon", "trainer.max_steps=150", report=True
    )
    best, characters = run.summary["best"], sorted(set(TEXT))
    model = GPT(GPTConfig(name="gpt", depth=1, width=32), 16, len(characters))
    model.load_state_dict(run.checkpoint("best")["model_state_dict"])
    ids = torch.tensor([characters.index(c) for c in TEXT[int(0.9 * len(TEXT)) :]])
    logits = torch.cat([model(window[None])[0] for window in ids[:-1].split(16)])
    assert best["val/loss"] == pytest.approx(
        functional.cross_entropy(logits, ids[1:]).item(), rel=1e-4
    )
    assert (
        best["val/perplexity"] == pytest.approx(math.exp(best["val/loss"]))
        and best["val/loss"] < 0.3
    )
    assert "&lt;b&gt;quick&lt;/b&gt;" in (run.path / "report.html").read_text()

    cli("predict", run.path, "brown fox ", "--out", "more.txt", "--length", 14, "--temperature", 0)
    assert Path("more.txt").read_text() == "brown fox jumps over the"
    assert "'Z' was not in the text" in cli(
        "predict", run.path, "Zoo", "--out", "more.txt", expect=2
    )
    assert json.loads(cli("evaluate", run.path, "--data", "text.txt", "--json"))["test/loss"] < 0.3
    assert "needs a language model" in refused("data=text", "data.path=text.txt")


def load(content, stored=None, **settings):
    Path("text.txt").write_bytes(content)
    keys = {"name": "text", "path": "text.txt", "val_fraction": 0.0, **settings}
    config = parse_config({"data": keys, "model": {"name": "gpt"}})
    return config.data.load(DataRequest(stored=stored))


def text_of(data):
    return decode_continuation([], data.splits["train"].tokens.tolist(), data.spec.encoding)[1]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("BMW's naïve ad\n", "utf-8"),
        (TEXT, "utf-16-le"),
        ("Où est le château? Très près de la forêt.\n", "cp1252"),
        ("Die Größe der Straße kostet 5 €.\n", "cp1252"),
        ("¿Dónde está el señor Muñoz?\n", "cp1252"),
        ("It was plain for long.\n" * 15_000 + "Then it wasn’t.\n", "cp1252"),
        (RUSSIAN, "cp1251"),
        ("吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n", "cp932"),
        ("我们今天去学校学习中文，明天在家里休息。\n", "gb18030"),
        ("我們今天去學校學習中文，明天在家裡休息。\n", "big5hkscs"),
        ("오늘은 날씨가 좋아서 공원에 산책을 갔습니다.\n", "cp949"),
    ],
    ids=lambda value: value[:10],
)
def test_the_encoding_is_found_and_shown(text, encoding):
    data = load(text.encode(encoding))
    assert text_of(data) == text
    assert data.notes == [f"text.txt is read as {encoding} (data.encoding sets this)"]


@pytest.mark.parametrize("max_bytes", [400, 401])
def test_detection_sees_no_half_character(monkeypatch, max_bytes):
    monkeypatch.setattr(encodings, "MAX_BYTES", max_bytes)
    text = "我们今天去学校学习中文，明天在家里休息。\n" * 20
    assert text_of(load(text.encode("gb18030"))) == text


@pytest.mark.parametrize("line", [RUSSIAN, "Voilà un été très naïf.\n"])
def test_a_bad_byte_in_utf_8_is_refused_with_its_line(monkeypatch, line):
    content = line.encode() * 200 + b"\xe9 " + line.encode()
    with pytest.raises(UsageError, match=r"line 201: the byte 0xe9.*data\.encoding"):
        load(content, encoding="utf-8")
    monkeypatch.setattr(encodings, "MAX_BYTES", 1000)
    with pytest.raises(UsageError, match=r"line 201: the byte 0xe9.*data\.encoding"):
        load(content)


def test_a_log_full_of_control_characters_is_text():
    log = "\x1b[32mok\x1b[0m étape\n" * 40
    assert text_of(load(log.encode())) == log


def test_the_user_names_the_encoding():
    polish = "Zażółć gęślą jaźń.\n"
    assert text_of(load(polish.encode("cp1250"), encoding="cp1250")) == polish
    assert text_of(load(polish.encode("utf-8-sig"), encoding="utf-8")) == polish


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT.encode("utf-8-sig") + b"\xff\n", "line 41: the byte 0xff is not utf-8.*encoding"),
        ("吾輩は猫である。\n".encode() * 40 + b"\xe9\n", "line 41: the byte 0xe9 is not utf-8"),
        (TEXT.encode() + b"\0", "line 41 holds a NUL"),
        (bytes(range(256)), r"is not text.*\.bin or \.npy"),
    ],
    ids=["bad byte after a byte-order mark", "no encoding fits", "NUL", "binary"],
)
def test_what_is_not_text_is_named(content, words):
    with pytest.raises(UsageError, match=words):
        load(content)


def test_a_saved_run_keeps_its_encoding_and_detects_that_of_new_files():
    content = RUSSIAN.encode("cp1251")
    stored = load(content).spec
    stored.encoding["file_encodings"] = {"data.path": "koi8-r"}  # as another chardet might say
    assert text_of(load(content, stored)) == content.decode("koi8-r")
    assert read_new_text(Path("text.txt"), stored) == RUSSIAN


@pytest.mark.parametrize(
    "content",
    [RUSSIAN.encode("cp1251"), TEXT.encode() * 200 + b"\xff\n", b"\x1b[1mbold\x1b[0m\n"],
    ids=["Cyrillic", "a late bad byte", "control characters"],
)
def test_reading_version_1_takes_what_is_not_unicode_for_windows_1252(content, monkeypatch):
    monkeypatch.setattr(encodings, "MAX_BYTES", 1000)  # which such a run doesn't heed
    stored = DataSpec("text", "language_model", [64], 99, rules=reading_rules(1))
    assert text_of(load(content, stored)) == content.decode("cp1252")
    assert read_new_text(Path("text.txt"), stored) == content.decode("cp1252")
    assert text_of(load(TEXT.encode(), stored)) == TEXT


@pytest.mark.slow
def test_token_files(train, refused):
    ids = (np.arange(999) * 7 % 31).astype("u2")
    ids.tofile("ids.bin")
    np.save("ids.npy", ids.astype("i4"))
    common = (*SMALL, "optimizer=sgd", "trainer.max_steps=6", "trainer.checks=false")
    run = train(*common, "data.path=ids.bin")
    assert largest_difference(run.weights, train(*common, "data.path=ids.npy").weights) == 0
    assert_same_run(run, train(*common, "data.path=ids.bin", "data.num_workers=1"))
    assert (
        largest_difference(
            run.weights, train(*common, "data.path=ids.bin", "trainer.micro_batch_size=3").weights
        )
        < 1e-5
    )
    assert "is 30, outside 0 to 19" in refused(*SMALL, "data.path=ids.bin", "data.vocab_size=20")
