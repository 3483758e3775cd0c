"""The hybrid head: Branching Attention, with the linear terms of `nn/terms.py` beside it."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from branchfit.nn.heads.base import mean_state
from branchfit.nn.heads.branching import Branching, BranchingSpec

# In fp16, for the first layers of ATT and AGG together, and for the n-grams.
_ATTENTION_BYTES, _NGRAM_BYTES, _NGRAM_BYTES_A_CLASS = 46_000, 30_000, 2400
_NARROWEST = 8
VERY_MANY_CLASSES = 200
"""Beyond these, each class needs n-grams of its own, and accuracy comes before the file's size."""
_NGRAMS_A_CLASS = 12
_MOST_NGRAM_WEIGHTS = 12_000_000


class HybridSpec(BranchingSpec):
    has_linear_terms = True
    # Alone, attention that has converged is overconfident. Here held-out rows weigh it, so it trains until it has.
    rate_scale, least_steps = 3, 300
    kind: Literal["hybrid"] = "hybrid"  # type: ignore[assignment]
    att: tuple[PositiveInt | Literal["auto"], ...] | None = ("auto",)  # type: ignore[assignment]
    agg: tuple[PositiveInt | Literal["auto"], ...] = ("auto", "auto")
    ngrams: NonNegativeInt | Literal["auto"] = "auto"
    """The most that it keeps. They hold tokens of the training texts, as hashes that can be reversed."""
    class_names: bool = True
    """Whether it starts from what the classes' names mean."""

    @property
    def reads_class_names(self) -> bool:
        return self.class_names

    @property
    def may_hold_ngrams(self) -> bool:
        return self.ngrams != 0

    def sized(self, classes: int, width: int) -> "HybridSpec":
        """The branches narrow as the states widen, so that the file stays small."""
        units = _ATTENTION_BYTES // (2 * width)
        att, hidden = max(_NARROWEST, units // 3), max(_NARROWEST, units - units // 3)
        ngrams = max(_NGRAM_BYTES, _NGRAM_BYTES_A_CLASS * classes) // (6 + 2 * classes)
        if classes > VERY_MANY_CLASSES:
            ngrams = min(_NGRAMS_A_CLASS * classes, _MOST_NGRAM_WEIGHTS // classes)
        changes = {
            "att": self.att and tuple(att if size == "auto" else size for size in self.att),
            "agg": self.agg and (*(hidden if size == "auto" else size for size in self.agg[:-1]), self.agg[-1]),
            "ngrams": ngrams if self.ngrams == "auto" else self.ngrams,
        }
        return BranchingSpec.sized(self.model_copy(update=changes), classes, width)


class Hybrid(Branching):
    def _shares(self, weights: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """aⱼ(vⱼ − v̄) + v̄ ÷ tokens.

        A transformer, and still more its adapter, writes the class into every state. That common part v̄ is split
        evenly, or it would be credited to whichever token the attention happened to rest on.
        """
        common = mean_state(values, mask)[:, None]
        return weights * (values - common) + (mask / mask.sum(1, keepdim=True))[..., None] * common
