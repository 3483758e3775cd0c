"""The prefix that a model expects before each text."""

import re
from typing import Any

import torch

from branchfit.store.hub.checkpoint import Checkpoint

_E5_PREFIX = "query: "
# These models ask for a prefix on their cards, and in no file.
_PREFIXES_BY_NAME = {
    r"(^|[/_]|--)(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?([@/]|$)": _E5_PREFIX,
    r"(^|[/_]|--)(nomic-embed-text-|nomic-ai(/|--)modernbert-embed-)": "classification: ",
}
# A copy that `save_pretrained` wrote names its model nowhere. These are the first numbers of the embedding of [CLS].
_CLS_ID = 101
_E5_CLS_EMBEDDINGS = {
    "e5-small-v2": (-0.0021, -0.0177, 0.0672, -0.0901, -0.0271, 0.0026, 0.0145, 0.0018),
    "e5-base-v2": (-0.0088, 0.0049, 0.0022, -0.0029, 0.0042, 0.0377, -0.0201, 0.0052),
    "e5-large-v2": (-0.0240, -0.0043, 0.0326, -0.0109, -0.0302, -0.0131, 0.0014, 0.0039),
}
# Allows for a copy in half precision.
_EMBEDDING_TOLERANCE = 5e-4


def expected_prefix(checkpoint: Checkpoint, model: Any) -> str:
    """The one that its files state, or else that of a model that is known by its name or by its weights."""
    stated = checkpoint.read_json("config_sentence_transformers.json")
    prompts = stated.get("prompts") or {}
    for name in ("classification", "Classification", stated.get("default_prompt_name")):
        if prompts.get(name):
            return str(prompts[name])
    for pattern, prefix in _PREFIXES_BY_NAME.items():
        if any(re.search(pattern, name, re.IGNORECASE) for name in checkpoint.known_names()):
            return prefix
    return _E5_PREFIX if _has_e5_weights(model) else ""


def _has_e5_weights(model: Any) -> bool:
    known = torch.tensor(list(_E5_CLS_EMBEDDINGS.values()))
    embedding = model.get_input_embeddings().weight[_CLS_ID : _CLS_ID + 1, : known.shape[1]]
    return embedding.numel() == known.shape[1] and bool((embedding - known).abs().amax(1).min() < _EMBEDDING_TOLERANCE)
