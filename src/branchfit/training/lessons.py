"""What a student imitates: a teacher's states along their main directions, at each of the student's own tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from branchfit.data.corpus import Corpus, Indices
from branchfit.text.tokenizer import Document, Span, Tokenizer
from branchfit.training.states import States

_DIRECTIONS = 32
_FIELD_STRIDE = 1 << 40

Lessons = NDArray[np.float16]
"""[tokens, directions], in the order of a corpus's `tokens`."""


def draw_up_lessons(
    documents: Sequence[Document], corpus: Corpus, student: Tokenizer, teacher: Tokenizer, states: States
) -> Lessons:
    """`corpus` is the student's reading of the documents, and `states` the teacher's."""

    def states_of(index: int) -> Tensor:
        return states([index])[0][0][0].float()

    centre, directions = main_directions(torch.stack([states_of(index).mean(0) for index in range(len(documents))]))
    lessons = np.zeros((len(corpus.tokens), directions.shape[1]), np.float16)
    for index, (document, start) in enumerate(zip(documents, corpus.starts, strict=True)):
        matched = matching_tokens(student.spans(document), teacher.spans(document))
        lessons[start : start + len(matched)] = ((states_of(index) - centre) @ directions).cpu().numpy()[matched]
    return lessons


def main_directions(means: Tensor) -> tuple[Tensor, Tensor]:
    """The centre of the texts' mean states, and [width, directions] in which those differ most.

    Tokens differ mostly by grammar, and whole texts by subject and tone. One scale serves all the directions,
    so that the strongest weigh the most. It gives the texts a variance of 1 along an average one.
    """
    centre = means.mean(0)
    centred = (means - centre).double()
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(means))
    variances, directions = variances[-_DIRECTIONS:], directions[:, -_DIRECTIONS:]
    # The solver's signs are arbitrary, and a run may resume on another machine.
    signs = directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
    return centre, (directions * signs / variances.mean().sqrt()).float()


def matching_tokens(ours: Sequence[Span], theirs: Sequence[Span]) -> Indices:
    """For each of our tokens, the first of theirs that ends no sooner."""
    reached = np.maximum.accumulate(_ends(theirs))
    return np.searchsorted(reached, np.minimum(_ends(ours), reached[-1]))


def _ends(spans: Sequence[Span]) -> Indices:
    return np.array([span.field * _FIELD_STRIDE + (span.end or 0) for span in spans])
