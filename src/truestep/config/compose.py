"""Composing a config from the defaults, with Hydra's errors explained."""

import filecmp
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import yaml
from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.core.utils import env_override
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from truestep.config.hydra_internals import start_hydra
from truestep.config.interpolation import Clock, moved_elsewhere, place
from truestep.config.mistakes import (
    other_launcher,
    refuse_removed_keys,
    refuse_unknown_keys,
    unknown_key,
    unknown_option,
    without_missing,
)
from truestep.config.registry import GROUPS
from truestep.errors import UsageError, did_you_mean
from truestep.utils.concealing import conceal_override, conceal_resolved
from truestep.utils.console import log
from truestep.utils.environment import (
    CONF,
    importing_without_gc,
    quieten_torch,
)
from truestep.utils.keys import OWN_KEYS, SAMPLING_KEYS, flatten, key_of, map_leaves, quoted

if TYPE_CHECKING:
    from truestep.config.schema import Config


class Composer:
    """Turns overrides into configs, for one command. `composing` makes one."""

    def __init__(self, main: Path, more: list[Path], config_name: str, flags: list[str]) -> None:
        self._main, self._more = main, more
        self.hydra = start_hydra(main, more)
        self.config_name = config_name
        self.flags = flags  # the flags that a later command needs to find the same options
        self.set_clock(Clock())

    def prefer(self, folder: Path | None) -> None:
        """Take options from this folder, if there is one, before any other of the user's."""
        if folder is not None:
            self.hydra = start_hydra(self._main, [folder, *self._more])

    def set_clock(self, clock: Clock) -> None:
        self.clock = clock
        clock.install()

    def parse(self, overrides: Sequence[str]) -> list[Override]:
        return OverridesParser.create(self.hydra.config_loader).parse_overrides(list(overrides))

    def tidy(self, overrides: Sequence[str]) -> list[str]:
        """Rewrite typed overrides for Hydra: conceal and quote values, add implied options."""
        tidied = [self._quote_if_needed(conceal_override(override)) for override in overrides]
        keys = {key_of(override) for override in tidied}
        implied = [g for g in GROUPS if f"{g}._target_" in keys and "custom" in GROUPS[g]]
        tidied = [f"{group}=custom" for group in implied if group not in keys] + tidied
        return tidied if keys & {"resume", "fork"} else self._mark_own_keys(tidied)

    def _mark_own_keys(self, overrides: list[str]) -> list[str]:
        """Under data=custom, mark the sampling keys typed without + as truestep's own."""
        typed = [one for one in overrides if one.partition("=")[0] in SAMPLING_KEYS]
        if not typed:
            return overrides
        others = [one for one in overrides if one not in typed]
        data = _as_written(self.compose(others, RunMode.MULTIRUN)).get("data") or {}
        taken = {*(f"data.{name}" for name in data), *map(key_of, others)}
        own = [one for one in typed if key_of(one) not in taken]
        if "_target_" not in data or not own:
            return overrides
        names = {key_of(one).removeprefix("data.") for one in own}
        if "folds" in names and "fold" not in data:
            names.add("fold")
        mark = f"++data.{OWN_KEYS}=[{','.join(sorted(names))}]"
        return [*(f"++{one}" if one in own else one for one in overrides), mark]

    def _quote_if_needed(self, override: str) -> str:
        key, equals, value = override.partition("=")
        if re.fullmatch(r"\+(experiment|debug)", key):  # a habit from other Hydra projects
            key = key[1:]
        if key in ("experiment", "debug") and value == "null":
            value = "none"
        if "," in value and key != "resume" and os.path.exists(value):  # noqa: PTH110 (which never raises)
            raise UsageError(f"Hydra splits {override} at its commas. {_quoting_hint(override)}")
        # Hydra's grammar has no room for a bare path or column name like "Größe (cm)" or "a=b".
        candidates = [key + equals + value]
        if equals and not re.match(r"['\"{]|(range|choice|interval|glob|sort|shuffle)\(", value):
            items = ",".join(quoted(item.strip()) for item in value[1:-1].split(","))
            is_list = value.startswith("[") and value.endswith("]")
            candidates.append(f"{key}=[{items}]" if is_list else f"{key}={quoted(value)}")
        for candidate in candidates:
            try:
                self.parse([candidate])
            except HydraException as error:
                problem = str(error).splitlines()[0]
            else:
                return candidate
        raise UsageError(f"Can't read {override!r} ({problem}). An override is KEY=VALUE.")

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """Return the config with Hydra's own node. In MULTIRUN, swept keys keep their defaults."""
        try:
            with self.explaining(overrides, mode):
                return self.hydra.compose_config(self.config_name, list(overrides), mode)
        except KeyError as error:  # from os.environ; OmegaConf's own are UsageErrors by now
            raise UsageError(f"hydra.job.env_copy: {error} is not set.") from None

    def checked(self, composed: DictConfig) -> "Config":
        """Validate a composed config, and return it typed."""
        plain = self.plain(composed)
        refuse_unknown_keys(plain)
        quieten_torch(profiling=flatten(plain).get("debug.name") == "profile")
        with importing_without_gc("torch" not in sys.modules):
            from truestep.config.schema import parse_config

        config = parse_config(plain)
        choices = composed.hydra.runtime.choices
        removed = [key_of(o) for o in typed_overrides(composed) if o.startswith("~")]
        removed += [g for g in GROUPS if None in (choices.get(g, ""), plain.get(g, ""))]
        refuse_removed_keys(removed, plain, config.plain())
        return config

    def typed_config(self, composed: DictConfig, folder: Path) -> tuple["Config", list[str]]:
        """Return a job's typed config, and its keys that follow the folder or the clock."""
        place(composed, folder)
        config = self.checked(composed)
        if not config.custom_options() or "${" not in str(unresolved(composed)):
            return config, []
        self.clock.later().install()
        try:
            elsewhere = flatten(self.checked(moved_elsewhere(composed)).plain())
        finally:
            self.clock.install()
            HydraConfig.instance().set_config(composed)
        added = flatten({group: one.model_extra for group, one in config.custom_options().items()})
        # Only text can be a folder or a time. A number always counts as a setting.
        texts = [key for key, value in added.items() if isinstance(value, str | list)]
        return config, [key for key in texts if added[key] != elsewhere.get(key)]

    def plain(self, composed: DictConfig) -> dict[str, Any]:
        """Return the resolved config as plain values, without Hydra's own node."""
        # For ${hydra:...}. `set_config` would copy Hydra's node, for every trial of a sweep.
        HydraConfig.instance().cfg = composed  # type: ignore[assignment]
        plain: Any = _as_written(composed)
        if "${" in str(plain):
            own = OmegaConf.masked_copy(composed, list(plain))
            with self.explaining([]), env_override(composed.hydra.job.env_set):
                written, plain = plain, OmegaConf.to_container(own, resolve=True)
                for _ in range(2):  # a key may follow a later one that holds a secret
                    plain = _with_references("", written, plain)
        return without_missing(plain)

    @contextmanager
    def explaining(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> Iterator[None]:
        """Turn the errors of Hydra, OmegaConf and YAML into usage errors."""
        try:
            yield
        except MissingConfigException as error:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            if group == "hydra/launcher":
                raise other_launcher(name) from None
            if not error.options:
                raise UsageError(str(error).split("\n\n")[0]) from None
            raise unknown_option(group, name, sorted(error.options)) from None
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            if isinstance(error, ConfigCompositionException):
                self._refuse_misplaced_sweep(overrides, mode)
            raise UsageError(self._explain(error, overrides)) from None

    def _refuse_misplaced_sweep(self, overrides: Sequence[str], mode: RunMode) -> None:
        for override in self.parse(overrides):
            line = str(override.input_line)
            key, _, value = line.partition("=")
            if mode == RunMode.RUN and override.value_type == ValueType.SIMPLE_CHOICE_SWEEP:
                raise UsageError(
                    f"{line} has several values. To sweep over them add --multirun; "
                    f"for a list write '{key}=[{value}]'. {_quoting_hint(line)}"
                )
            if override.is_sweep_override() and override.is_hydra_override():
                raise UsageError(f"Hydra's own keys can't be swept. {_quoting_hint(line)}")

    def _explain(self, error: Exception, overrides: Sequence[str]) -> str:
        # These mistakes share one exception type, and only its text has the key as it was typed.
        message = str(error)
        if found := re.match(r"Could not override '([^']+)'", message):
            return self._explain_unknown_key(found[1], overrides)
        if found := re.search(r"is already at '(.*?)'|Multiple values for (\S+)\.", message):
            return f"{found[1] or found[2]} exists already: set it without +."
        cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
        return "\n".join(message.strip().splitlines()[:4]) + cause

    def _explain_unknown_key(self, key: str, overrides: Sequence[str]) -> str:
        choices = [o for o in overrides if "." not in key_of(o) and key_of(o) != key]
        choices += [o for o in overrides if key_of(o) == "hydra.searchpath"]
        try:
            composed = self.hydra.compose_config(self.config_name, choices, RunMode.MULTIRUN)
        except HydraException:
            composed = self.hydra.compose_config(self.config_name, [], RunMode.MULTIRUN)
        plain: Any = OmegaConf.to_container(composed)
        hydra_keys = [*flatten({"hydra": plain.pop("hydra")}), "hydra/launcher", "hydra/sweeper"]
        if key in ("hydra.sweeper.trials", "hydra.sweeper.batch", "hydra.sweeper.seed"):
            return f"{key} belongs to hydra/sweeper=search."
        if key.startswith("hydra"):
            return f"Unknown key {key}.{did_you_mean(key, hydra_keys)}"
        if "@" in key:
            return f"No option is chosen at {key}. To add one there, write +{key}=…"
        return unknown_key(key, plain)


def _with_references(key: str, written: Any, resolved: Any) -> Any:
    """Return a resolved config in which the secrets that it has read are references again."""
    if isinstance(written, dict) and isinstance(resolved, dict):
        return {k: _with_references(f"{key}.{k}", written.get(k), v) for k, v in resolved.items()}
    if isinstance(written, list) and isinstance(resolved, list):
        return [_with_references(key, *pair) for pair in zip(written, resolved, strict=True)]
    if isinstance(written, str) and "${" in written:
        return map_leaves(partial(conceal_resolved, key, written), resolved)
    return resolved


def unresolved(composed: DictConfig) -> dict[str, Any]:
    """Return the config as written, by dotted key, without Hydra's own node."""
    return flatten(_as_written(composed))


def _as_written(composed: DictConfig) -> dict[str, Any]:
    items = composed.items_ex(resolve=False, keys=[key for key in composed if key != "hydra"])
    return {
        str(key): OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
        for key, value in items
    }


def typed_overrides(composed: DictConfig) -> list[str]:
    """Return the overrides as typed, without resolving the interpolations in them."""
    return cast(list[str], OmegaConf.to_container(composed.hydra.overrides.task))


def _quoting_hint(override: str) -> str:
    key, _, value = override.partition("=")
    return f'If it is one value, write "{key}={quoted(value)}".'


@contextmanager
def composing(
    config_dir: str | None = None, config_path: str | None = None, config_name: str | None = None
) -> Iterator[Composer]:
    """Yield a Composer over truestep's conf/, `config_dir` and ./conf, in that order."""
    main = Path(config_path).absolute() if config_path else CONF
    if config_dir is not None and not Path(config_dir).is_dir():
        raise UsageError(f"--config-dir: {config_dir} is not a folder.")
    named = dict.fromkeys(Path(name).resolve() for name in (CONF, config_dir, "conf") if name)
    more = [folder for folder in named if folder.is_dir() and folder != main]
    for folder in more:
        for file in folder.glob("*/*.yaml"):
            built_in = main / file.relative_to(folder)
            if built_in.exists() and not filecmp.cmp(file, built_in):
                log.warning(f"{file} is hidden by the built-in option of that name. Rename it.")
    given = {"--config-dir": config_dir, "--config-path": config_path, "--config-name": config_name}
    flags = [f"{flag}={value}" for flag, value in given.items() if value]

    version.setbase("1.3")
    here = str(Path.cwd())
    sys.path.append(here)  # as beside a Hydra script, for callbacks and pkg:// search paths
    try:
        with keeping_root_logger():
            yield Composer(main, more, config_name or "config", flags)
    finally:
        sys.path.remove(here)
        GlobalHydra.instance().clear()
        HydraConfig.instance().cfg = None


@contextmanager
def keeping_root_logger() -> Iterator[None]:
    """Restore the root logger afterwards, so one job's log file doesn't get the next's lines."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        for handler in set(root.handlers) - set(handlers):
            handler.close()
        root.handlers = handlers
        root.setLevel(level)
