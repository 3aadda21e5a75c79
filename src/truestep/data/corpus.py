"""`data=text`: one file, a glob of shards, or a mixture of such sources."""

import glob
import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field

from truestep.data import tokens
from truestep.data.encodings import EncodedFilesConfig, FileEncodings
from truestep.data.samplers import MixtureSampler
from truestep.data.source import PATH_KEYS, WHOLE_FILE_LIMIT, digest, digest_file, require_file
from truestep.data.spec import SPLITS, Data, DataRequest, DataSpec
from truestep.data.text_files import TextFiles, refuse_too_much_text
from truestep.data.tokenizer import Tokenizer, load_tokenizer
from truestep.data.tokens import TokenFiles
from truestep.data.windows import JoinedWindows, Windows
from truestep.errors import UsageError, listed
from truestep.utils.options import Count, Fraction, Location, Moved, Name, NonNegative

Locations = Location | Annotated[list[Location], Field(min_length=1)] | None
# Beyond this many windows, their order is computed instead of being held in an array.
LAZY_FROM, LAZY_FROM_FOR_ONE_FILE = 2**18, 2**24


class Source:
    """One entry of `data.path`, `data.val_path` or `data.test_path`: a file, or a glob."""

    tokens: Any  # an array or `TokenFiles`, once it is read

    def __init__(self, split: str, key: str, pattern: str) -> None:
        self.split, self.key, self.pattern = split, key, pattern
        self.is_glob = not Path(pattern).exists() and glob.has_magic(pattern)
        self.files = [Path(pattern)]
        if self.is_glob:
            found = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 (it is absolute)
            self.files = [Path(name) for name in found if Path(name).is_file()]

    def digest(self) -> str:
        if not self.is_glob:
            return digest_file(self.files[0])
        is_small = sum(file.stat().st_size for file in self.files) <= WHOLE_FILE_LIMIT
        samples = None if is_small else max(2, 256 // len(self.files))
        return digest(digest_file(file, samples).encode() for file in self.files)


class TextConfig(EncodedFilesConfig):
    holds_tokens: ClassVar[bool] = True

    path: Moved[Locations] = None  # type: ignore[assignment]
    val_path: Moved[Locations] = None  # type: ignore[assignment]
    weights: list[NonNegative] | None = None
    val_fraction: Fraction = 0.1
    context: Count = 64
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "uint16"
    vocab_size: Count | None = None
    field: Name | None = None
    tokenizer: Name | None = None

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
            for number, path in enumerate(patterns := _as_list(paths)):
                key = PATH_KEYS[split] + (f"[{number}]" if len(patterns) > 1 else "")
                sources.append(Source(split, key, path))
        return sources

    def paths(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for source in self._sources():
            if source.is_glob and source.files:
                found |= {f"{source.key}, shard {n}": str(f) for n, f in enumerate(source.files)}
            else:
                found[source.key] = source.pattern
        return found

    def check_paths(self) -> None:
        trained_on: dict[Path, str] = {}  # the training globs, by the files that they match
        for source in self._sources():
            if not source.files:
                raise UsageError(f"{source.key}: no file matches {source.pattern}.")
            for file in source.files:
                require_file(file, source.key)
                if source.split == "train" and source.is_glob:
                    trained_on[file.resolve()] = source.pattern
                elif source.split != "train" and file.resolve() in trained_on:
                    raise UsageError(
                        f"{file} is held out ({source.key}), but would be trained on: it also "
                        f"matches {trained_on[file.resolve()]}. Narrow that glob."
                    )

    def load(self, request: DataRequest) -> Data:
        sources = self._sources()
        train_files = [file for one in sources if one.split == "train" for file in one.files]
        settings = {"context": self.context, "token_dtype": self.token_dtype}
        spec = DataSpec("text", "language_model", [self.context], None, encoding=settings)
        data = Data({}, spec, {source.key: source.digest() for source in sources})
        encodings = FileEncodings(self, request, "text")
        files = TextFiles(self.field, encodings.choose, request.rules)
        if self.field:
            spec.encoding["field"] = self.field
            _refuse_field_without_records(train_files, files)
        if self.tokenizer:
            stored = tokens.tokenizer_of(request.stored.encoding) if request.stored else None
            self._tokenize(sources, stored or load_tokenizer(self.tokenizer), files, data)
        elif _hold_token_ids(train_files):  # held-out files then do too, whatever their names
            spec.outputs = self._open_tokens(sources, request)
        else:
            spec.encoding["characters"] = _read_characters(sources, files)
            spec.outputs = max(self.vocab_size or 0, len(spec.encoding["characters"]))
        encodings.record(data)
        self._split(sources, data, request)
        lazy_from = LAZY_FROM_FOR_ONE_FILE if len(train_files) == 1 else LAZY_FROM
        is_large = len(data.splits["train"]) > lazy_from
        spec.has_lazy_order = request.stored.has_lazy_order if request.stored else is_large
        for source in sources:
            if source.is_glob:
                count = len(source.files)
                data.notes.append(f"{source.key}: {count:,} shards, in the order of their names")
        return data

    def is_quick_to_read(self) -> bool:
        return not self.tokenizer and super().is_quick_to_read()

    def _tokenize(
        self, sources: list[Source], tokenizer: Tokenizer, files: TextFiles, data: Data
    ) -> None:
        """Give each source its tokens, from the cache if they are there."""
        if self.vocab_size and self.vocab_size < tokenizer.size:
            raise UsageError(
                f"data.vocab_size={self.vocab_size}, but the tokenizer has {tokenizer.size} tokens."
            )
        data.spec.outputs = size = self.vocab_size or tokenizer.size
        data.spec.encoding["tokenizer"] = tokenizer.stored
        data.fingerprint["data.tokenizer"] = tokenizer.digest
        for source in sources:
            ids = tokens.tokenized(source.files, tokenizer, files)
            source.tokens = TokenFiles.open(ids, self.token_dtype, size)
        count = sum(len(source.tokens) for source in sources)
        data.notes.append(f"{count:,} tokens by {self.tokenizer}, which knows {tokenizer.size:,}")

    def _open_tokens(self, sources: list[Source], request: DataRequest) -> int:
        """Give each source its tokens, and return the size of the vocabulary."""
        size = request.stored.outputs if request.stored else self.vocab_size
        for source in sources:
            source.tokens = TokenFiles.open(source.files, self.token_dtype, size)
        is_small = sum(len(source.tokens) for source in sources) <= WHOLE_FILE_LIMIT // 2
        if size is None or (is_small and not request.stored):  # the scan also checks every id
            largest = max(source.tokens.largest() for source in sources)
        return size or largest + 1

    def _split(self, sources: list[Source], data: Data, request: DataRequest) -> None:
        """Fill `data.splits`. In a mixture, each source also has a validation set of its own."""
        trains, vals, tests = ([one for one in sources if one.split == split] for split in SPLITS)
        has_own_val = len(vals) == len(trains)
        cut = partial(self._cut_windows, ignore_index=request.ignore_index)
        by_source = []
        for number, source in enumerate(trains):
            given = {"val": vals[number]} if has_own_val else {}
            given |= {"test": tests[0]} if tests else {}
            by_source.append(cut(source, given))
        if len(trains) == 1:
            data.splits = dict(by_source[0])
            data.locate = self._locate
            return
        stored = request.stored.encoding if request.stored else {}
        names = data.spec.encoding["sources"] = stored.get("sources") or _names_of(trains)
        for split in by_source[0]:
            own = by_source[:1] if split == "test" and tests else by_source
            data.splits[split] = JoinedWindows([windows[split] for windows in own])
        if "val" in by_source[0]:
            data.splits |= {f"val_{n}": own["val"] for n, own in zip(names, by_source, strict=True)}
            data.val_is_pooled = has_own_val or not vals
        if vals and not has_own_val:
            data.splits["val"] = cut(trains[0], {"val": vals[0]})["val"]
        self._mix(data, names, JoinedWindows([windows["train"] for windows in by_source]))

    def _cut_windows(
        self, source: Source, given: dict[str, Source], ignore_index: int
    ) -> dict[str, Windows]:
        """Hold out a source's end, since neighbouring windows are too alike for a random split."""
        parts = {split: own.tokens for split, own in given.items()}
        whole, end = source.tokens, len(source.tokens)
        for split, fraction in (("test", self.test_fraction), ("val", self.val_fraction)):
            if fraction and split not in parts:
                start = max(0, int(end - fraction * len(whole)))
                parts[split], end = whole[start:end], start
        parts["train"] = whole[:end]
        windows = {}
        for split in sorted(parts, key=SPLITS.index):
            if len(parts[split]) < 2:
                short = given.get(split, source).pattern
                raise UsageError(f"{short} is too short: {split} gets {len(parts[split])} tokens.")
            windows[split] = Windows(parts[split], self.context, ignore_index, split == "train")
        return windows

    def _mix(self, data: Data, names: list[str], train: JoinedWindows) -> None:
        """Give the data a sampler that draws from its sources by their weights."""
        sizes = list(map(len, train.parts))
        weights = self.weights or [float(size) for size in sizes]
        data.order = partial(MixtureSampler, sizes, weights, self.shuffle)
        shares = [f"{n} {100 * w / sum(weights):.3g}%" for n, w in zip(names, weights, strict=True)]
        data.notes.append(f"a mixture of {listed(shares, 12)} (data.weights sets this)")

        def locate(split: str, example: int) -> str:
            if split == "train":
                source, example = map(int, train.place(torch.tensor([example])))
                split = names[source]
            return self._locate(split, example)

        data.locate = locate

    def _locate(self, name: str, example: int) -> str:
        return f"the {name} text, near token {example * self.context:,}"


def _as_list(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


def _hold_token_ids(files: list[Path]) -> bool:
    """Return whether the files hold token ids rather than text, or raise if there are both."""
    kinds = {file.suffix in tokens.SUFFIXES: file.name for file in files}
    if len(kinds) > 1:
        raise UsageError(
            f"data.path has both token ids ({kinds[True]}) and text ({kinds[False]}), "
            "which share no vocabulary. Narrow the glob, or set data.tokenizer."
        )
    return True in kinds


def _refuse_field_without_records(paths: list[Path], files: TextFiles) -> None:
    if not any(path.suffix not in tokens.SUFFIXES and files.has_records(path) for path in paths):
        raise UsageError(f"data.field is for JSON Lines and Parquet, which {paths[0]} is not.")


def _read_characters(sources: list[Source], files: TextFiles) -> str:
    """Give each source its tokens, and return the vocabulary."""
    refuse_too_much_text([file for source in sources for file in source.files])
    texts = ["".join(map(files.whole, source.files)) for source in sources]
    characters = "".join(sorted(set().union(*texts)))
    for source, text in zip(sources, texts, strict=True):
        source.tokens = tokens.encode_text(text, characters, source.pattern)
    return characters


def _names_of(sources: list[Source]) -> list[str]:
    """Name sources for their metrics: by file, by folder, or by both, as tells them apart."""
    # Of a glob, the part before the first wildcard counts.
    paths = [Path(re.sub(r"[*?[].*", "_", s.pattern) if s.is_glob else s.pattern) for s in sources]
    by_file = []
    for path in paths:
        stem = path.name.partition(".")[0].strip("_-")
        by_file.append(path.parent.name if stem in ("", "train") else stem)
    by_folder = [path.parent.name for path in paths]
    for choice in (by_file, by_folder, [f"{path.parent.name}_{path.stem}" for path in paths]):
        names = [re.sub(r"[^\w-]+", "_", name).strip("_-") for name in choice]
        if all(names) and len(set(names)) == len(names):
            return names
    return [str(number + 1) for number in range(len(sources))]
