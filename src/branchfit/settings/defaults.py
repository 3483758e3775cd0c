"""Each default stands once, in its spec. Hydra gets it from here, so a file in `conf/` holds only what it changes.

Such a file names its spec in its defaults list, as `/branching_spec@_here_`. Hydra refuses a key that the spec's
node lacks, so each node leaves out what users may not set.
"""

from typing import Any

from hydra.core.config_store import ConfigStore

from branchfit.fitting.schedule import HEAD_ONLY, AdapterSpec, ScheduleSpec
from branchfit.nn.encoders import ArchitectureSpec
from branchfit.nn.heads import HeadSpec
from branchfit.nn.layers import LayersSpec
from branchfit.settings.logger import LoggerSettings
from branchfit.settings.run import Settings, TokenizerSettings
from branchfit.spec import Spec, members
from branchfit.tasks import TaskSpec

_LANGUAGE_MODEL_KEYS = ("window", "activation_penalty", "change_penalty", "gist_weight", "sampled_pieces")
_CLASSIFIER_KEYS = ("label_smoothing", "like_lengths", "grad_tokens")
_HEAD_ONLY_KEYS = ("min_steps", "cache_states")
_EACH_SCHEDULES_OWN = ("name", "phases", "epochs", "lr")


def register_defaults() -> None:
    for name, node in _nodes().items():
        ConfigStore.instance().store(f"{name}_spec", node, provider="branchfit")


def _nodes() -> dict[str, dict[str, Any]]:
    run = _defaults(Settings, "encoder", "tokenizer", "trial")
    del run["data"]["language"]
    head_only = HEAD_ONLY.model_dump(mode="json", exclude={*_LANGUAGE_MODEL_KEYS, "adapter"})
    del head_only["dropout"]["output"]
    by_kind = [
        *(_defaults(encoder, "direction") for encoder in members(ArchitectureSpec)),
        *(_defaults(head) for head in members(HeadSpec)),
        *(_defaults(task, "labels", "spread", "origin") for task in members(TaskSpec)),
    ]
    return {
        "run": run,
        "tokenizer": _defaults(TokenizerSettings),
        "logger": _defaults(LoggerSettings),
        "layers": _defaults(LayersSpec),
        "head_only": head_only,
        "classifier": {key: head_only[key] for key in head_only if key not in _EACH_SCHEDULES_OWN + _HEAD_ONLY_KEYS},
        "language_model": _defaults(ScheduleSpec, *_CLASSIFIER_KEYS, *_HEAD_ONLY_KEYS, "adapter"),
        "adapter": _defaults(AdapterSpec),
        **{node["kind"]: node for node in by_kind},
    }


def _defaults(spec: type[Spec], *hidden: str) -> dict[str, Any]:
    return spec.model_construct().model_dump(mode="json", exclude=set(hidden))
