"""What a fit reads of long texts. Its heads share one way of cutting them, and so one pass of the encoder."""

import numpy as np
from numpy.typing import NDArray

from branchfit.core.planning.automatic import has_many_heads
from branchfit.core.planning.plan import Plan
from branchfit.features.states import Tokens
from branchfit.fitting.excerpts import TokenCounts, excerpt_tokens
from branchfit.nn.encoders.hub import HubSpec
from branchfit.runtime.excerpts import Excerpts


def read_tokens(plan: Plan, whole: Tokens) -> tuple[Tokens, Excerpts | None]:
    """Of each of the plan's documents, and the way to cut new texts. That is None if texts are read whole."""
    if not plan.has_labels or has_many_heads(plan.context.settings):
        return whole, None
    training = sorted({document for head in plan.heads for document in head.documents["train"]})
    texts = [whole[document] for document in training]
    most_tokens = _most_tokens(plan, list(map(len, texts)))
    if most_tokens is None:
        return whole, None
    counts = TokenCounts(texts, _memberships(plan, training))
    excerpts = counts.excerpts(most_tokens)
    positions = dict(zip(training, counts.positions(most_tokens), strict=True))
    documents = ((document, whole[document]) for document in range(len(whole)))
    read = [
        ids[positions[document] if document in positions else excerpts.positions(ids)] for document, ids in documents
    ]
    return read, excerpts


def _most_tokens(plan: Plan, lengths: list[int]) -> int | None:
    settings = plan.context.settings
    if settings.data.tokens != "auto":
        return None if settings.data.tokens == "all" else settings.data.tokens
    is_transformer = plan.pretrained and isinstance(plan.pretrained.manifest.encoder, HubSpec)
    is_hybrid = settings.head.has_linear_terms and settings.caches_states
    return excerpt_tokens(lengths, settings.effort) if is_transformer and is_hybrid else None


def _memberships(plan: Plan, training: list[int]) -> NDArray[np.float32]:
    """Of the `training` documents, in the classes of all the heads."""
    by_head = []
    for head in plan.heads:
        by_row = head.task.memberships(head.targets["train"]).numpy()
        by_document = np.zeros((len(training), by_row.shape[1]), np.float32)
        np.add.at(by_document, np.searchsorted(training, head.documents["train"]), by_row)
        by_head.append(by_document)
    memberships = np.hstack(by_head)
    shares: NDArray[np.float32] = memberships / memberships.sum(1, keepdims=True)
    return shares
