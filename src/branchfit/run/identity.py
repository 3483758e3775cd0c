"""A run's identity: the settings that decide its result. Its folder is named and found again by them.

A setting is left out while it has the value in the tables below, so that a run from before the setting existed is
still found. Those values are not the defaults, and must never change: a default may be corrected, and a run with the
new one is then another run. Enter each new setting with the value at which a run behaves as it did without it.
"""

from typing import Any

from branchfit.data.inputs import LOCATIONS
from branchfit.settings.run import Settings
from branchfit.settings.trainer import TrainerSettings

_CLASSES: dict[str, Any] = {"labels": [], "class_weights": None, "threshold": "auto"}
_UNRECORDED: dict[str, Any] = {
    "encoder": None,
    "direction": None,
    "baselines": ["tfidf"],
    "data": {
        **dict.fromkeys(("language", "classes", "group", "sample", "test_sample", "sheet", "format", "columns")),
        **{"text": ["text"], "label": ["label"], "holdout": 0.1, "folds": "auto", "encoding": "utf-8"},
    },
    "tokenizer": {"vocab_size": None, "sample_characters": 20_000_000, "prefix": None},
    "layers": {"kind": "last", "index": None, "cells": False, "standardise": False},
    "schedule": {
        "adapter": None,
        "phases": {"epochs": None, "lr_scale": 1},
        "dropout": dict.fromkeys(("embedding", "input", "weight", "hidden", "output"), 0),
        **{"shape": "one_cycle", "lr_decay": 2.6, "weight_decay": 0.1, "clip": None, "drop_mult": 1},
        **{"window": 70, "activation_penalty": 2, "change_penalty": 1, "gist_weight": 0, "sampled_pieces": None},
        **{"label_smoothing": 0, "min_steps": 0, "like_lengths": False, "cache_states": True, "grad_tokens": 1400},
    },
    "self_training": {"rounds": "auto", "epochs": 1.5, "rows": 10_000, "tolerance": 0},
    "imitation": {"layer": None, "weight": 30, "rows": 20_000},
    "trainer": {"precision": "auto", "max_steps": None},
    "save": {"name": None, "half": False, "encoder": True},
}
_UNRECORDED_BY_KIND: dict[str, dict[str, Any]] = {
    "awd_lstm": {"embedding": 400, "hidden": 1152, "layers": 3, "direction": "forward"},
    "bilstm": {"embedding": 300, "hidden": 300, "layers": 1},
    "single_label": {**_CLASSES, "positive_label": None},
    "multi_label": {**_CLASSES, "separators": ",;|"},
    "regression": {"labels": ["value"], "spread": 1, "origin": 0},
    "branching": {
        "att": [50],
        "agg": [50, 10],
        "last_token": False,
        "att_dropout": 0,
        "agg_dropout": 0.2,
        "dropout": 0.1,
    },
    "concat": {"hidden": 50, "dropout": 0.4, "hidden_dropout": 0.1},
    "self_attention": {"att_width": 350, "rows": 30, "hidden": 64, "penalty": 1, "dropout": 0.4},
}


def identity(settings: Settings, classes: int = 2) -> dict[str, Any]:
    """By dotted key. Files are not among them: they count by their content, not by their paths.

    `classes` is the most that a head may have. Sizes that follow from it are recorded as numbers.
    """
    values = with_sizes(settings, classes).model_dump(mode="json", exclude=_without_effect(settings))
    by_kind = {
        key: _UNRECORDED_BY_KIND.get(values[key]["kind"], {}) for key in ("encoder", "task", "head") if values.get(key)
    }
    return _recorded(values, _UNRECORDED | by_kind)


def with_sizes(settings: Settings, classes: int) -> Settings:
    """With numbers for the sizes that release 0.1 fixed, and that now follow the classes."""
    head = settings.head if settings.head.has_linear_terms else settings.head.sized(classes, width=0)
    schedule = settings.schedule.model_copy(update={"min_steps": settings.schedule.least_steps(classes, head)})
    return settings.model_copy(update={"head": head, "schedule": schedule})


def _without_effect(settings: Settings) -> dict[str, Any]:
    ignored: dict[str, Any] = {
        **dict.fromkeys(("pretrained", "logger", "out", "subfolder", "overwrite", "cache", "trial"), True),
        "cache_limit_gb": True,
        "data": {*LOCATIONS, "source"},
        "tokenizer": {"path"},
        "self_training": {"teacher"} if settings.self_training_rounds else True,
        "imitation": {"teacher"} if settings.imitation.teacher else True,
        "save": {"report"},
        "trainer": TrainerSettings.model_fields.keys() - {"precision", "max_steps"},
    }
    if settings.trains_language_model:
        ignored |= dict.fromkeys(("task", "layers", "head", "baselines"), True)
    return ignored


def _recorded(values: dict[str, Any], unrecorded: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = unrecorded[key] if isinstance(unrecorded.get(key), dict) else {}
        if isinstance(value, dict):
            flat |= _recorded(value, inner, f"{prefix}{key}.")
        elif inner and isinstance(value, list):
            flat[prefix + key] = [_recorded(item, inner) for item in value]
        elif key not in unrecorded or value != unrecorded[key]:
            flat[prefix + key] = value
    return flat
