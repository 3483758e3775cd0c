"""Explanations with chosen numbers, for the tests of what draws them."""

import re
from math import log

from branchfit.inference.explanation import Explanation, Token

MARKERS_SHARE = 5.0


def made_up(text, shares, prediction=None, weights=None, explained=None, **others):
    """A marker, and a token for each run of letters or other character. `shares` are theirs, of every label's logit."""
    prediction = prediction or {"value": MARKERS_SHARE + sum(shares)}
    logits = {label: log(share / (1 - share)) for label, share in prediction.get("probabilities", {}).items()}
    logits = logits or {"value": prediction["value"]}
    explained = explained or list(logits)
    tokens = [Token("text", None, None, "", 0.5, None, dict.fromkeys(explained, MARKERS_SHARE))]
    weights = weights or [0.5 / len(shares)] * len(shares)
    for match, share, weight in zip(re.finditer(r"\w+|\S", text), shares, weights, strict=True):
        tokens.append(Token("text", *match.span(), match[0], weight, None, dict.fromkeys(explained, share)))
    bias = {label: logits[label] - MARKERS_SHARE - sum(shares) for label in explained}
    return Explanation({"text": text}, prediction, True, "", logits, bias, tokens, **others)
