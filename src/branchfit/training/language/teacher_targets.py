"""What a student imitates: a teacher's states along their main directions, at each of the student's own tokens."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from branchfit.cache import cached_entry
from branchfit.console import progress
from branchfit.data.corpus import Corpus, Indices
from branchfit.errors import BranchFitError
from branchfit.features.states import States
from branchfit.text.tokenizer import Document, Span, Tokenizer

_DIRECTIONS = 32
_FIELD_STRIDE = 1 << 40

TeacherTargets = NDArray[np.float16]
"""[tokens, directions], in the order of a corpus's `tokens`."""


def build_teacher_targets(
    documents: Sequence[Document], corpus: Corpus, student: Tokenizer, teacher: Tokenizer, states: States, entry: Path
) -> TeacherTargets:
    """`corpus` is the student's reading of the documents, and `states` the teacher's. `entry` is in the cache."""

    def each_text(title: str) -> Iterator[Tensor]:
        with progress(title, len(documents)) as advance:
            for index in range(len(documents)):
                (layer,) = states([index]).layers.values()
                yield layer[0].cpu().float()
                advance(1, "texts")

    def build(folder: Path) -> None:
        centre, directions = main_directions(torch.stack([own.mean(0) for own in each_text("Comparing the texts")]))
        with (folder / "lessons").open("wb") as file:
            for document, own in zip(documents, each_text("Matching the tokens"), strict=True):
                matched = matching_tokens(student.spans(document), teacher.spans(document))
                file.write(((own - centre) @ directions).half().numpy()[matched].tobytes())

    return np.memmap(cached_entry(entry, build) / "lessons", np.float16, mode="r").reshape(len(corpus.tokens), -1)


def main_directions(means: Tensor) -> tuple[Tensor, Tensor]:
    """The centre of the texts' mean states, and [width, directions] in which those differ most.

    Tokens differ mostly by grammar, and whole texts by subject and tone. One scale serves all the directions,
    so that the strongest weigh the most. It gives the texts a variance of 1 along an average one.
    """
    if not means.isfinite().all():
        raise BranchFitError("the teacher's states overflow: set trainer.precision=bf16 or fp32")
    if means.std(0).norm() <= 1e-4 * (centre := means.mean(0)).norm():
        raise BranchFitError("the teacher reads all these texts alike: choose one that knows their language")
    centred = (means - centre).double()
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(means))
    variances, directions = variances[-_DIRECTIONS:], directions[:, -_DIRECTIONS:]
    # The solver's signs are arbitrary, and a run may resume on another machine.
    signs = directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
    return centre, (directions * signs / variances.mean().sqrt()).float()


def matching_tokens(ours: Sequence[Span], theirs: Sequence[Span]) -> Indices:
    """For each of our tokens, the first of theirs that ends no sooner."""
    reached = np.maximum.accumulate(_ends(theirs))
    return np.asarray(np.searchsorted(reached, np.minimum(_ends(ours), reached[-1])))


def _ends(spans: Sequence[Span]) -> Indices:
    return np.array([span.field * _FIELD_STRIDE + (span.end or 0) for span in spans])
