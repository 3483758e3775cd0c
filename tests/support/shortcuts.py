"""Costs that each of a thousand tiny runs would pay, and that no test is about.

They are cut in pytest's process and in the ranks that it forks. A command in a process of its own pays them all.
"""

import dataclasses
import gc
import importlib.metadata
import os
import pickle
from functools import cache

from hydra._internal import config_loader_impl, defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import Overrides, _create_interpolation_map, create_defaults_list
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser

from branchfit.files import shipped

_DEFAULTS_LISTS = {}


def take_shortcuts():
    """Call it before Lightning is imported."""
    for owner, name, step in HYDRA_STEPS:
        setattr(owner, name, step)
    # Hydra would copy every stored spec for each composition, and never changes one.
    ConfigStore.__deepcopy__ = lambda store, memo: store
    # Each of Lightning's trainers would read the metadata of all installed packages.
    importlib.metadata.entry_points = cache(importlib.metadata.entry_points)
    # Only a power cut would show that nothing waited for the disk.
    os.fsync = lambda descriptor: None
    # At the default of 700 new objects, Python searches all that earlier tests left for garbage again and again.
    gc.set_threshold(50_000)


def _remembering(step, key_of):
    """Gives a new copy of the step's first result for that key. A key of None is not remembered."""
    results = {}

    def remembering(*arguments, **options):
        key = key_of(*arguments, **options)
        if key is None:
            return step(*arguments, **options)
        if key not in results:
            results[key] = pickle.dumps(step(*arguments, **options))
        return pickle.loads(results[key])

    remembering.__wrapped__ = step
    return remembering


def _if_shipped(repo, key):
    """A test may rewrite files of its own, so only what comes from the shipped ones is remembered."""
    folders = [source.path for source in repo.get_sources() if source.scheme() == "file"]
    return key if folders == [str(shipped("conf"))] else None


def _defaults_list(repo, config_name, overrides_list, prepend_hydra, skip_missing):
    """Which files are merged depends on the chosen groups alone, and not on the values that are set."""
    values = Overrides(repo, overrides_list).config_overrides
    groups = [override for override in overrides_list if override not in values]
    key = _if_shipped(repo, (config_name, prepend_hydra, skip_missing, *(group.input_line for group in groups)))
    if key is None or key not in _DEFAULTS_LISTS:
        _DEFAULTS_LISTS[key] = create_defaults_list(repo, config_name, groups, prepend_hydra, skip_missing)
    return dataclasses.replace(_DEFAULTS_LISTS[key], config_overrides=values)


def _interpolation_map(overrides, defaults, self_added):
    """Only a default that interpolates reads it."""
    is_read = any(default.is_interpolation() for default in defaults)
    return _create_interpolation_map(overrides, defaults, self_added) if is_read else None


_defaults_list.__wrapped__ = create_defaults_list
_interpolation_map.__wrapped__ = _create_interpolation_map
_parsed = _remembering(OverridesParser.parse_rule, lambda parser, line, rule: (line, rule))
_loaded = _remembering(ConfigRepository.load_config, lambda repo, config_path: _if_shipped(repo, config_path))
_merged = _remembering(
    ConfigLoaderImpl._compose_config_from_defaults_list,
    lambda loader, defaults, repo: _if_shipped(repo, repr(defaults)),
)
# Hydra takes as long to compose settings as a tiny run takes to train. It still does all the work, but only once.
HYDRA_STEPS = [
    (OverridesParser, "parse_rule", _parsed),
    (ConfigRepository, "load_config", _loaded),
    (config_loader_impl, "create_defaults_list", _defaults_list),
    (defaults_list, "_create_interpolation_map", _interpolation_map),
    (ConfigLoaderImpl, "_compose_config_from_defaults_list", _merged),
]
