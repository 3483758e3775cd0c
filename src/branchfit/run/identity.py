"""A run's identity: the settings that decide its result. Its folder is named and found again by them."""

from typing import Any

from branchfit.data.inputs import LOCATIONS
from branchfit.settings.run import Settings
from branchfit.settings.trainer import TrainerSettings

DECIDING_TRAINER_KEYS = {"precision", "max_steps"}


def identity(settings: Settings) -> dict[str, Any]:
    """By dotted key. Files are not among them: they count by their content, not by their paths."""
    return dotted(settings.model_dump(mode="json", exclude=_without_effect(settings)))


def dotted(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with keys such as `head.dropout`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _without_effect(settings: Settings) -> dict[str, Any]:
    ignored: dict[str, Any] = {
        **dict.fromkeys(("pretrained", "logger", "out", "subfolder", "overwrite", "cache", "trial"), True),
        "cache_limit_gb": True,
        "data": {*LOCATIONS, "source"},
        "tokenizer": {"path"},
        "self_training": {"teacher"} if settings.self_training_rounds or settings.reads_unlabelled_rows else True,
        "imitation": {"teacher"} if settings.imitation.teacher else True,
        "save": {"report"},
        "trainer": TrainerSettings.model_fields.keys() - DECIDING_TRAINER_KEYS,
    }
    if settings.effort == "normal":
        ignored["effort"] = True
    if settings.data.tokens == "auto":
        ignored["data"].add("tokens")
    if settings.trains_language_model:
        ignored |= dict.fromkeys(("task", "layers", "head", "baselines"), True)
    return ignored
