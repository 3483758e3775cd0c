"""The settings that a run's folder holds, from which an unfinished run goes on."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from branchfit.console import log
from branchfit.fitting.schedule import AdapterSpec
from branchfit.run.identity import DECIDING_TRAINER_KEYS, identity
from branchfit.settings.callbacks import EARLY_STOPPING, TARGET
from branchfit.settings.refusals import checked_settings
from branchfit.settings.run import SELF_TRAINING_ROUNDS, Settings

CONFIG = "config.yaml"
# These describe one start of a run, and not the run. Texts leave only if the present command says so.
_OF_THE_COMMAND = {"out", "subfolder", "overwrite", "cache", "cache_limit_gb", "logger.with_text"}


def stored_settings(folder: Path) -> Settings | None:
    """None if the folder has none that can be read."""
    try:
        stored = yaml.safe_load((folder / CONFIG).read_bytes())
        settings = Settings.model_validate(stored)
    except (OSError, ValueError, yaml.YAMLError):
        return None
    return _as_release_0_2_ran(settings, folder) if "effort" not in stored and _is_under_way(folder) else settings


def with_choices_made(command: Settings) -> Settings:
    """What the command leaves automatic stays as the run under way in `out=` has it, which an older release chose."""
    stored = unfinished_settings(command)
    if not (stored and _is_under_way(Path(str(command.out)).expanduser())):
        return command
    adapter = command.schedule.adapter
    if adapter and adapter.layers == "auto":
        if stored.schedule.adapter:
            adapter = adapter.model_copy(update={"layers": stored.schedule.adapter.layers})
        elif adapter.optional:
            adapter = None
    has_rounds = command.reads_unlabelled_rows and stored.self_training.rounds == SELF_TRAINING_ROUNDS
    return _with(command, adapter, has_rounds, reads_whole_texts=stored.data.tokens == "all")


def _is_under_way(folder: Path) -> bool:
    return any(folder.glob("checkpoints/**/step-*")) and not (folder / "metrics.json").exists()


def _as_release_0_2_ran(settings: Settings, folder: Path) -> Settings:
    """What its automatic choices came to, written out, so that its checkpoints fit."""
    adapter = settings.schedule.adapter
    if adapter and adapter.optional and not (folder / "checkpoints" / "adapter").is_dir():
        adapter = None
    has_rounds = settings.reads_unlabelled_rows and settings.data.unlabelled and not settings.self_training_obstacle
    adapter = adapter and adapter.model_copy(update={"layers": "all"})
    is_hybrid = settings.head.has_linear_terms and settings.caches_states
    return _with(settings, adapter, bool(has_rounds), reads_whole_texts=is_hybrid)


def _with(settings: Settings, adapter: AdapterSpec | None, has_rounds: bool, reads_whole_texts: bool) -> Settings:
    changes: dict[str, object] = {"schedule": settings.schedule.model_copy(update={"adapter": adapter})}
    if has_rounds:
        changes["self_training"] = settings.self_training.model_copy(update={"rounds": SELF_TRAINING_ROUNDS})
    if reads_whole_texts and settings.data.tokens == "auto" and not settings.trains_language_model:
        changes["data"] = settings.data.model_copy(update={"tokens": "all"})
    return settings.model_copy(update=changes)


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
