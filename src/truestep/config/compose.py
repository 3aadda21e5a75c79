"""Composing configs with Hydra, with its errors put into the user's terms."""

import filecmp
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import env_override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from truestep.config.hydra_internals import start_hydra
from truestep.config.interpolation import Clock, differing_arguments, moved, place
from truestep.config.mistakes import (
    CONF,
    other_launcher,
    refuse_removed_keys,
    refuse_unknown_keys,
    unknown_key,
    unknown_option,
    without_missing,
)
from truestep.config.registry import GROUPS
from truestep.errors import UsageError, did_you_mean
from truestep.utils.environment import importing_for_good, quieten_torch
from truestep.utils.keys import OWN_KEYS, SAMPLING_KEYS, flatten, key_of, quoted

if TYPE_CHECKING:
    from truestep.config.schema import Config

log = logging.getLogger(__name__)


class Composer:
    def __init__(self, main: Path, more: list[Path], config_name: str, flags: list[str]) -> None:
        self._main, self._more = main, more
        self.hydra = start_hydra(main, more)
        self.config_name = config_name
        self.flags = flags  # with which a command finds the same options again
        self.set_clock(Clock())

    def prefer(self, folder: Path | None) -> None:
        """Take options from this folder before any other of the user's."""
        if folder is None:
            return
        GlobalHydra.instance().clear()
        self.hydra = start_hydra(self._main, [folder, *self._more])

    def set_clock(self, clock: Clock) -> None:
        self.clock = clock
        clock.install()

    def parse(self, overrides: Sequence[str]) -> list[Override]:
        return OverridesParser.create(self.hydra.config_loader).parse_overrides(list(overrides))

    def tidy(self, overrides: Sequence[str]) -> list[str]:
        """What the user typed, as Hydra needs it."""
        tidied = [self._parsable(override) for override in overrides]
        keys = {key_of(override) for override in tidied}
        implied = [g for g in GROUPS if f"{g}._target_" in keys and "custom" in GROUPS[g]]
        tidied = [f"{group}=custom" for group in implied if group not in keys] + tidied
        return tidied if "resume" in keys else self._with_own_keys(tidied)

    def _with_own_keys(self, overrides: list[str]) -> list[str]:
        """Under data=custom, a key that is set without + and isn't the user's is truestep's."""
        typed = [one for one in overrides if one.partition("=")[0] in SAMPLING_KEYS]
        if not typed:
            return overrides
        others = [one for one in overrides if one not in typed]
        data = _as_written(self.compose(others, RunMode.MULTIRUN)).get("data") or {}
        added = {key_of(one) for one in others}
        own = [
            one
            for one in typed
            if key_of(one)[len("data.") :] not in data and key_of(one) not in added
        ]
        if "_target_" not in data or not own:
            return overrides
        names = {key_of(one).removeprefix("data.") for one in own}
        names |= {"fold"} if "folds" in names and "fold" not in data else set()
        mark = f"++data.{OWN_KEYS}=[{','.join(sorted(names))}]"
        return [*(f"++{one}" if one in own else one for one in overrides), mark]

    def _parsable(self, override: str) -> str:
        key, equals, value = override.partition("=")
        if re.fullmatch(r"\+(experiment|debug)", key):  # a habit from other Hydra projects
            key = key[1:]
        value = "none" if key in ("experiment", "debug") and value == "null" else value
        if "," in value and key != "resume" and os.path.exists(value):  # noqa: PTH110 (any text)
            raise UsageError(f"Hydra splits {override} at its commas. {_as_one_value(override)}")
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
        """With `hydra`'s own node. In MULTIRUN mode, swept keys keep their defaults."""
        with self.explaining(overrides):
            try:
                return self.hydra.compose_config(self.config_name, list(overrides), mode)
            except KeyError as error:
                if type(error) is not KeyError:  # OmegaConf's own, which is explained
                    raise
                raise UsageError(f"hydra.job.env_copy: {error} is not set.") from None

    def checked(self, composed: DictConfig) -> "Config":
        plain = self.plain(composed)
        refuse_unknown_keys(plain)
        quieten_torch(profiling=flatten(plain).get("debug.name") == "profile")
        with importing_for_good("torch" not in sys.modules):
            from truestep.config.schema import parse_config

        config = parse_config(plain)
        choices = composed.hydra.runtime.choices
        removed = [key_of(o) for o in typed_overrides(composed) if o.startswith("~")]
        removed += [g for g in GROUPS if None in (choices.get(g, ""), plain.get(g, ""))]
        refuse_removed_keys(removed, plain, config.plain())
        return config

    def settled(self, composed: DictConfig, folder: Path) -> tuple["Config", list[str]]:
        """The config of a job in this folder, and its keys that follow the folder or the clock."""
        place(composed, folder)
        config = self.checked(composed)
        if not config.custom_options() or "${" not in str(unresolved(composed)):
            return config, []
        self.clock.later().install()
        try:
            return config, differing_arguments(config, self.checked(moved(composed)))
        finally:
            self.clock.install()
            HydraConfig.instance().set_config(composed)

    def plain(self, composed: DictConfig) -> dict[str, Any]:
        HydraConfig.instance().set_config(composed)  # for ${hydra:...}
        plain: Any = _as_written(composed)
        if "${" in str(plain):
            own = OmegaConf.masked_copy(composed, list(plain))
            with self.explaining([]), env_override(composed.hydra.job.env_set):
                plain = OmegaConf.to_container(own, resolve=True)
        return without_missing(plain)

    @contextmanager
    def explaining(self, overrides: Sequence[str]) -> Iterator[None]:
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
            raise UsageError(self._explain(error, overrides)) from None

    def _explain(self, error: Exception, overrides: Sequence[str]) -> str:
        message = str(error)
        if found := re.match(r"Could not override '([^']+)'", message):
            return self._unknown(found[1], overrides)
        if found := re.match(r"Ambiguous value for argument '(.*)'", message):
            key, _, value = found[1].partition("=")
            return (
                f"{found[1]} has several values. To sweep over them add --multirun; "
                f"for a list write '{key}=[{value}]'. {_as_one_value(found[1])}"
            )
        if found := re.match(r"Sweeping over Hydra's configuration.*'(.*)'", message):
            return f"Hydra's own keys can't be swept. {_as_one_value(found[1])}"
        if found := re.search(r"is already at '(.*?)'|Multiple values for (\S+)\.", message):
            return f"{found[1] or found[2]} exists already: set it without +."
        cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
        return "\n".join(message.strip().splitlines()[:4]) + cause

    def _unknown(self, key: str, overrides: Sequence[str]) -> str:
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


def unresolved(composed: DictConfig) -> dict[str, Any]:
    """The config as written, by dotted key, without Hydra's own node."""
    return flatten(_as_written(composed))


def _as_written(composed: DictConfig) -> dict[str, Any]:
    items = composed.items_ex(resolve=False, keys=[key for key in composed if key != "hydra"])
    return {
        str(key): OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
        for key, value in items
    }


def typed_overrides(composed: DictConfig) -> list[str]:
    """Reading Hydra's list item by item would resolve the interpolations in them."""
    typed: Any = OmegaConf.to_container(composed.hydra.overrides.task)
    return typed


def _as_one_value(override: str) -> str:
    key, _, value = override.partition("=")
    return f'If it is one value, write "{key}={quoted(value)}".'


@contextmanager
def composing(
    config_dir: str | None = None, config_path: str | None = None, config_name: str | None = None
) -> Iterator[Composer]:
    """Options come from truestep's conf/, then from `config_dir` and the working directory's."""
    main = Path(config_path).absolute() if config_path else CONF
    if config_dir is not None and not Path(config_dir).is_dir():
        raise UsageError(f"--config-dir: {config_dir} is not a folder.")
    named = dict.fromkeys(Path(name).resolve() for name in (CONF, config_dir, "conf") if name)
    more = [folder for folder in named if folder.is_dir() and folder != main]
    for folder in more:
        _warn_of_hidden_options(folder, main)
    given = {"--config-dir": config_dir, "--config-path": config_path, "--config-name": config_name}
    flags = [f"{flag}={value}" for flag, value in given.items() if value]

    version.setbase("1.3")
    GlobalHydra.instance().clear()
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
    """Hydra configures it for a job, whose log file must not get the next one's lines."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        for handler in set(root.handlers) - set(handlers):
            handler.close()
        root.handlers = handlers
        root.setLevel(level)


def _warn_of_hidden_options(folder: Path, main: Path) -> None:
    for file in folder.glob("*/*.yaml"):
        built_in = main / file.relative_to(folder)
        if built_in.exists() and not filecmp.cmp(file, built_in):
            log.warning(f"{file} is hidden by the built-in option of that name. Rename it.")
