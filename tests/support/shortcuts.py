"""Costs that each of a thousand tiny runs would pay, and that no test is about.

They are cut in pytest's process and in the ranks that it forks. A command in a process of its own pays them all.
"""

import gc
import os
import pickle
from functools import cache

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from branchfit.files import shipped
from branchfit.settings import compose

_GROUPS = {folder.name for folder in shipped("conf").iterdir() if folder.is_dir()}


def take_shortcuts():
    compose.compose = composed_from_kept_groups
    # Only a power cut would show that nothing waited for the disk.
    os.fsync = lambda descriptor: None
    # At the default of 700 new objects, Python searches all that earlier tests left for garbage again and again.
    gc.set_threshold(50_000)


def composed_from_kept_groups(name, overrides):
    """What `hydra.compose` gives. That takes as long as a tiny run's training, and nearly all of it is for groups."""
    try:
        groups = tuple(line for line in overrides if _chooses_group(line))
        values = [_parsed(line) for line in overrides if not _chooses_group(line)]
        if not any(value.is_sweep_override() or value.is_hydra_override() for value in values):
            config = pickle.loads(_with_groups(name, groups))
            ConfigLoaderImpl._apply_overrides_to_config(values, config)
            return config
    except hydra.errors.HydraException:
        # Hydra decides which mistake is named, and in what words.
        pass
    return hydra.compose(name, overrides)


def _chooses_group(line):
    override = _parsed(line)
    return override.key_or_group in _GROUPS and not isinstance(override.value(), dict)


@cache
def _parsed(line):
    return OverridesParser.create().parse_override(line)


@cache
def _with_groups(name, groups):
    return pickle.dumps(hydra.compose(name, list(groups)))
