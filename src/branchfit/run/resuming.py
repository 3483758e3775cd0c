"""The settings that a run's folder holds, from which an unfinished run goes on."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from branchfit.console import log
from branchfit.run.identity import DECIDING_TRAINER_KEYS, identity
from branchfit.settings.callbacks import EARLY_STOPPING, TARGET
from branchfit.settings.refusals import checked_settings
from branchfit.settings.run import Settings

CONFIG = "config.yaml"
# These describe one start of a run, and not the run. Texts leave only if the present command says so.
_OF_THE_COMMAND = {"out", "subfolder", "overwrite", "cache", "cache_limit_gb", "logger.with_text"}


def stored_settings(folder: Path) -> Settings | None:
    """None if the folder has none that can be read."""
    try:
        return Settings.model_validate(yaml.safe_load((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, yaml.YAMLError):
        return None


def unfinished_settings(command: Settings) -> Settings | None:
    """Those of the unfinished run that `out=` names, unless the command is to replace it."""
    if not command.out or command.subfolder or command.overwrite:
        return None
    folder = Path(command.out).expanduser()
    return None if (folder / "metrics.json").exists() else stored_settings(folder)


def resumed_settings(stored: Settings, command: Settings, defaults: Settings, named: Collection[str]) -> Settings:
    """`stored`, with what the command changes: the keys that it has `named`, and all that differ from `defaults`.

    Where that makes another run of it, the folder refuses as it does any other.
    """
    # Importing a class runs code, so a folder may name only the one that we ship. The command must name the others.
    trusted = {name: entry for name, entry in stored.callbacks.items() if entry[TARGET] == EARLY_STOPPING}
    stored = stored.model_copy(update={"callbacks": trusted})
    trainer = command.trainer.model_dump(exclude=DECIDING_TRAINER_KEYS)
    named = {*named, *_OF_THE_COMMAND, *(f"trainer.{key}" for key in trainer)}
    stored_values, given, default = (settings.model_dump(mode="json") for settings in (stored, command, defaults))
    try:
        settings = checked_settings(_overlaid(stored_values, given, default, named))
    except ValueError:
        return command
    asked = identity(command)
    kept = [key for key, value in identity(settings).items() if asked.get(key) != value]
    if kept:
        log.info(f"{command.out} holds an unfinished run, which keeps its own settings, such as {', '.join(kept[:5])}")
    return settings


def _overlaid(stored: Any, given: Any, default: Any, named: Collection[str], key: str = "") -> Any:
    if key in named:
        return given
    if not all(isinstance(value, dict) for value in (stored, given, default)):
        return stored if given == default else given
    changed = {
        name: _overlaid(stored.get(name), value, default.get(name), named, f"{key}.{name}".lstrip("."))
        for name, value in given.items()
        if name in stored or value != default.get(name)
    }
    return stored | changed
