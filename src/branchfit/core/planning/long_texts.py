"""What a fit reads of long texts. Its heads share one way of cutting them, and so one pass of the encoder."""

import numpy as np
from numpy.typing import NDArray

from branchfit.core.planning.automatic import has_many_heads
from branchfit.core.planning.plan import Plan
from branchfit.features.states import Tokens
from branchfit.fitting.excerpts import TokenCounts, excerpt_tokens
from branchfit.nn.encoders.hub import HubSpec
from branchfit.runtime.excerpts import Excerpts, Positions

# Enough to show the evidence. Counting takes memory and time by the texts times the classes.
_MOST_COUNTED = 4000


def read_tokens(plan: Plan, whole: Tokens) -> tuple[Tokens, Excerpts | None]:
    """Of each of the plan's documents, and the way to cut new texts. That is None if texts are read whole."""
    training = _training_documents(plan)
    most_tokens = _most_tokens(plan, [len(whole[document]) for document in training])
    if most_tokens is None:
        return whole, None
    excerpts = Excerpts(most_tokens, (), (), plan.field_marker)
    counted: dict[int, Positions] = {}
    if training:
        sample = sorted(np.random.default_rng(0).permutation(training)[:_MOST_COUNTED].tolist())
        counts = TokenCounts([whole[document] for document in sample], _memberships(plan, sample), plan.field_marker)
        excerpts = counts.excerpts(most_tokens)
        counted = dict(zip(sample, counts.positions(most_tokens), strict=True))
    read = []
    for document in range(len(whole)):
        ids = whole[document]
        read.append(ids[counted[document] if document in counted else excerpts.positions(ids)])
    return read, excerpts


def _training_documents(plan: Plan) -> list[int]:
    """None for many heads, since each would have to store the evidence for all."""
    if not plan.has_labels or has_many_heads(plan.context.settings):
        return []
    return sorted({document for head in plan.heads for document in head.documents["train"]})


def _most_tokens(plan: Plan, lengths: list[int]) -> int | None:
    settings = plan.context.settings
    if settings.data.tokens != "auto":
        return None if settings.data.tokens == "all" else settings.data.tokens
    is_transformer = plan.pretrained and isinstance(plan.pretrained.manifest.encoder, HubSpec)
    is_hybrid = settings.head.has_linear_terms and settings.caches_states
    return excerpt_tokens(lengths, settings.effort) if lengths and is_transformer and is_hybrid else None


def _memberships(plan: Plan, documents: list[int]) -> NDArray[np.float32]:
    """Of these sorted training documents, in the classes of all the heads."""
    by_head = []
    for head in plan.heads:
        of_rows = np.array(head.documents["train"])
        rows = np.flatnonzero(np.isin(of_rows, documents))
        by_row = head.task.memberships(head.targets["train"][rows]).numpy()
        by_document = np.zeros((len(documents), by_row.shape[1]), np.float32)
        np.add.at(by_document, np.searchsorted(documents, of_rows[rows]), by_row)
        by_head.append(by_document)
    memberships = np.hstack(by_head)
    shares: NDArray[np.float32] = memberships / memberships.sum(1, keepdims=True)
    return shares
