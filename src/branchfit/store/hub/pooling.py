"""The pooling that a sentence-transformers model was trained with, and the warning where it is not the mean.

We never pool as such a model does. Its vector is one marker's state, so an exact explanation would give the marker
everything, and of a long text it would see one window.
"""

from collections.abc import Mapping
from typing import Any

from branchfit.store.encoder import Manifest

_FLAG = "pooling_mode_"
_MEANS = {"mean", "mean_tokens", "mean_sqrt_len_tokens"}
# The library has had two names for most of them.
_DESCRIBED = {
    "cls": "the first token's state",
    "cls_token": "the first token's state",
    "lasttoken": "the last token's state",
}


def own_pooling(config: Mapping[str, Any]) -> str | None:
    """None for the mean. Older files have a flag for each mode, and newer ones name the modes."""
    flagged = [key.removeprefix(_FLAG) for key, on in config.items() if key.startswith(_FLAG) and on]
    stated = config.get("pooling_mode") or flagged
    modes = [stated] if isinstance(stated, str) else stated
    return None if not modes or _MEANS.intersection(modes) else str(modes[0])


def pooling_warning(manifest: Manifest) -> str | None:
    if not manifest.pooling:
        return None
    vector = _DESCRIBED.get(manifest.pooling, f"{manifest.pooling} pooling")
    return (
        f"{manifest.name} was trained to give {vector} as a text's vector, but BranchFiT takes the mean of all its "
        "states, so it may do worse here than its published scores: compare it with the default encoder, auto"
    )
