"""`data=text`: one file, a glob of shards, or a mixture of such sources."""

import glob
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from truestep.data import encodings
from truestep.data.samplers import MixtureSampler
from truestep.data.source import PATH_KEYS, WHOLE_FILE_LIMIT, digest, digest_file, existing_file
from truestep.data.spec import SPLITS, Data, DataRequest, DataSpec
from truestep.data.tokens import (
    SUFFIXES,
    JoinedWindows,
    TokenFiles,
    Windows,
    encode_text,
    read_text,
    refuse_too_much_text,
)
from truestep.errors import UsageError, listed
from truestep.utils.options import Count, Fraction, Location, Moved, NonNegative

Tokens = np.ndarray | TokenFiles
Locations = Location | Annotated[list[Location], Field(min_length=1)] | None
# Windows, from which on no array holds their order. A lone file keeps its usual order for longer.
LAZY_FROM, LAZY_FROM_FOR_ONE_FILE = 2**18, 2**24


@dataclass
class Source:
    split: str
    key: str  # of the config
    typed: str
    tokens: Any = field(init=False)

    def __post_init__(self) -> None:
        self.is_glob = not Path(self.typed).exists() and glob.has_magic(self.typed)
        self.files = [Path(self.typed)]
        if self.is_glob:
            found = sorted(glob.glob(self.typed, recursive=True))  # noqa: PTH207 (an absolute one)
            self.files = [Path(name) for name in found if Path(name).is_file()]

    def digest(self) -> str:
        if not self.is_glob:
            return digest_file(self.files[0])
        is_small = sum(file.stat().st_size for file in self.files) <= WHOLE_FILE_LIMIT
        samples = None if is_small else max(2, 256 // len(self.files))
        return digest(digest_file(file, samples).encode() for file in self.files)


class TextConfig(encodings.EncodedFilesConfig):
    holds_tokens: ClassVar[bool] = True

    path: Moved[Locations] = None  # type: ignore[assignment]
    val_path: Moved[Locations] = None  # type: ignore[assignment]
    weights: list[NonNegative] | None = None
    val_fraction: Fraction = 0.1
    context: Count = 64
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "uint16"
    vocab_size: Count | None = None

    def check(self, group: str) -> None:
        if self.folds:
            raise UsageError("data.folds doesn't apply to text, whose splits are cut from its end.")
        super().check(group)
        count = len(_as_list(self.path))
        if self.weights is not None and (len(self.weights) != count or not any(self.weights)):
            raise UsageError(
                f"data.weights needs a weight for each of the {count} entries of data.path, "
                "and not all 0."
            )
        if isinstance(self.val_path, list) and len(self.val_path) != count:
            raise UsageError("data.val_path takes one path, or one for each entry of data.path.")

    def _sources(self) -> list[Source]:
        sources = []
        for split, paths in zip(SPLITS, (self.path, self.val_path, self.test_path), strict=True):
            for number, path in enumerate(typed := _as_list(paths)):
                key = PATH_KEYS[split] + (f"[{number}]" if len(typed) > 1 else "")
                sources.append(Source(split, key, path))
        return sources

    def paths(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for source in self._sources():
            if source.is_glob and source.files:
                found |= {f"{source.key}, shard {n}": str(f) for n, f in enumerate(source.files)}
            else:
                found[source.key] = source.typed
        return found

    def check_paths(self) -> None:
        sources = self._sources()
        for source in sources:
            if not source.files:
                raise UsageError(f"{source.key}: no file matches {source.typed}.")
            for file in source.files:
                existing_file(str(file), source.key)
        shards = {
            file.resolve(): source
            for source in sources
            if source.split == "train" and source.is_glob
            for file in source.files
        }
        for source in (one for one in sources if one.split != "train"):
            for file in (one for one in source.files if one.resolve() in shards):
                raise UsageError(
                    f"{file} is held out ({source.key}), but would be trained on: it also matches "
                    f"{shards[file.resolve()].typed}. Narrow that glob."
                )

    def load(self, request: DataRequest) -> Data:
        sources = self._sources()
        settings = {"context": self.context, "token_dtype": self.token_dtype}
        spec = DataSpec("text", "language_model", [self.context], None, encoding=settings)
        data = Data({}, spec, {source.key: source.digest() for source in sources})
        file_encodings = encodings.FileEncodings(self, request, "text")
        if _hold_tokens(sources):
            spec.outputs = self._open_tokens(sources, request)
        else:
            spec.encoding["characters"] = _read_characters(sources, file_encodings)
            spec.outputs = max(self.vocab_size or 0, len(spec.encoding["characters"]))
        file_encodings.record(data)
        self._split(sources, data, request)
        is_one_file = sum(len(one.files) for one in sources if one.split == "train") == 1
        is_large = len(data.splits["train"]) > (
            LAZY_FROM_FOR_ONE_FILE if is_one_file else LAZY_FROM
        )
        spec.has_lazy_order = request.stored.has_lazy_order if request.stored else is_large
        for source in (one for one in sources if one.is_glob):
            data.notes.append(
                f"{source.key}: {len(source.files):,} shards, in the order of their names"
            )
        return data

    def _open_tokens(self, sources: list[Source], request: DataRequest) -> int:
        """Returns the size of the vocabulary. Much data is read whole only to find that out."""
        size = request.stored.outputs if request.stored else self.vocab_size
        for source in sources:
            source.tokens = TokenFiles.open(source.files, self.token_dtype, size)
        is_small = sum(len(source.tokens) for source in sources) <= WHOLE_FILE_LIMIT // 2
        if size is None or (is_small and not request.stored):
            largest = max(source.tokens.largest() for source in sources)
        return size or largest + 1

    def _split(self, sources: list[Source], data: Data, request: DataRequest) -> None:
        ignore_index, stored = (
            request.ignore_index,
            request.stored.encoding if request.stored else {},
        )
        trains, vals, tests = ([one for one in sources if one.split == split] for split in SPLITS)
        has_own_val = len(vals) == len(trains)
        by_source = []
        for number, source in enumerate(trains):
            given = {"val": vals[number]} if has_own_val else {}
            given |= {"test": tests[0]} if tests else {}
            by_source.append(self._windows(source, given, ignore_index))
        if len(trains) == 1:
            data.splits = dict(by_source[0])
            data.locate = lambda split, i: f"the {split} text, near token {i * self.context:,}"
            return
        names = data.spec.encoding["sources"] = stored.get("sources") or _names_of(trains)
        for split in (split for split in SPLITS if split in by_source[0]):
            own = by_source[:1] if split == "test" and tests else by_source
            data.splits[split] = JoinedWindows([windows[split] for windows in own])
        if "val" in by_source[0]:
            data.splits |= {f"val_{n}": own["val"] for n, own in zip(names, by_source, strict=True)}
        data.val_is_pooled = "val" in by_source[0] and (has_own_val or not vals)
        if vals and not has_own_val:
            data.splits["val"] = self._windows(trains[0], {"val": vals[0]}, ignore_index)["val"]
        self._mix(data, names, JoinedWindows([windows["train"] for windows in by_source]))

    def _windows(
        self, source: Source, given: dict[str, Source], ignore_index: int
    ) -> dict[str, Windows]:
        """Neighbouring windows are too alike for a random split, so the end is held out."""
        tokens: dict[str, Tokens] = {split: own.tokens for split, own in given.items()}
        whole, end = source.tokens, len(source.tokens)
        for split, fraction in (("test", self.test_fraction), ("val", self.val_fraction)):
            if fraction and split not in tokens:
                start = max(0, int(end - fraction * len(whole)))
                tokens[split], end = whole[start:end], start
        tokens["train"] = whole[:end]
        for split in (split for split in SPLITS if split in tokens and len(tokens[split]) < 2):
            short = given.get(split, source).typed
            raise UsageError(f"{short} is too short: {split} gets {len(tokens[split])} tokens.")
        return {
            split: Windows(tokens[split], self.context, ignore_index, moving=split == "train")
            for split in SPLITS
            if split in tokens
        }

    def _mix(self, data: Data, names: list[str], train: JoinedWindows) -> None:
        sizes = list(map(len, train.parts))
        weights = self.weights or [float(size) for size in sizes]
        data.order = partial(MixtureSampler, sizes, weights, self.shuffle)
        shares = [
            f"{n} {100 * weight / sum(weights):.3g}%"
            for n, weight in zip(names, weights, strict=True)
        ]
        data.notes.append(f"a mixture of {listed(shares, 12)} (data.weights sets this)")

        def locate(split: str, example: int) -> str:
            if split == "train":
                source, example = map(int, train.place(torch.tensor([example])))
                split = names[source]
            return f"the {split} text, near token {example * self.context:,}"

        data.locate = locate


def _as_list(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


def _hold_tokens(sources: list[Source]) -> bool:
    """Held-out files are of the training files' kind, whatever their names."""
    files = [file for source in sources if source.split == "train" for file in source.files]
    kinds = {file.suffix in SUFFIXES: file.name for file in files}
    if len(kinds) > 1:
        raise UsageError(
            f"data.path has both token ids ({kinds[True]}) and text ({kinds[False]}), "
            "which share no vocabulary. Narrow the glob, or tokenise all of it."
        )
    return True in kinds


def _read_characters(sources: list[Source], file_encodings: encodings.FileEncodings) -> str:
    """Gives each source its tokens, and returns the vocabulary."""
    refuse_too_much_text([file for source in sources for file in source.files])
    texts = []
    for source in sources:
        keys = [
            f"{source.key}, shard {n}" if source.is_glob else source.key
            for n in range(len(source.files))
        ]
        choosers = [partial(file_encodings.choose, key) for key in keys]
        texts.append("".join(map(read_text, source.files, choosers)))
    characters = "".join(sorted(set().union(*texts)))
    for source, content in zip(sources, texts, strict=True):
        source.tokens = encode_text(content, characters, source.typed)
    return characters


def _names_of(sources: list[Source]) -> list[str]:
    """For their metrics: the file's name, or the folder's, or both, as far as that tells apart."""
    paths = [
        Path(re.split(r"[*?[]", one.typed)[0] + "_" if one.is_glob else one.typed)
        for one in sources
    ]
    stems = [path.name.partition(".")[0].strip("_-") for path in paths]
    choices = (
        [
            path.parent.name if stem in ("", "train") else stem
            for path, stem in zip(paths, stems, strict=True)
        ],
        [path.parent.name for path in paths],
        [f"{path.parent.name}_{path.stem}" for path in paths],
    )
    for choice in choices:
        names = [re.sub(r"[^\w-]+", "_", name).strip("_-") for name in choice]
        if all(names) and len(set(names)) == len(names):
            return names
    return [str(number + 1) for number in range(len(sources))]
