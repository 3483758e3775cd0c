"""Heads, and the table of their kinds."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from branchfit.nn.heads.base import Head
from branchfit.nn.heads.branching import Branching, BranchingSpec
from branchfit.nn.heads.concat import Concat, ConcatSpec

HeadSpec = Annotated[BranchingSpec | ConcatSpec, Field(discriminator="kind")]

HEADS: dict[str, Callable[[Any, int, int, float], Head]] = {"branching": Branching, "concat": Concat}
