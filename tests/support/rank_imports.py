"""The process that forks the tests' ranks imports this, so that no rank pays for Lightning or for Hydra's start."""

from importlib import import_module

from branchfit.cli.imports import quick_imports
from support.shortcuts import take_shortcuts

take_shortcuts()
with quick_imports():
    for name in ("pytest", "branchfit.evaluation.baselines", "support.runs"):
        import_module(name)
    import_module("branchfit.settings.compose").compose_settings([])
