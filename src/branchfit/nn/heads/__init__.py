"""Heads, and the table of their kinds."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from branchfit.nn.heads.base import Head
from branchfit.nn.heads.branching import Branching, BranchingSpec
from branchfit.nn.heads.concat import Concat, ConcatSpec
from branchfit.nn.heads.hybrid import Hybrid, HybridSpec
from branchfit.nn.heads.self_attention import SelfAttention, SelfAttentionSpec

HeadSpec = Annotated[BranchingSpec | HybridSpec | ConcatSpec | SelfAttentionSpec, Field(discriminator="kind")]

HEADS: dict[str, Callable[[Any, int, int, float], Head]] = {
    "branching": Branching,
    "hybrid": Hybrid,
    "concat": Concat,
    "self_attention": SelfAttention,
}
