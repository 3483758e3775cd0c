"""What a check is given, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import Literal, NamedTuple

from branchfit.distributed.ranks import Ranks
from branchfit.features.compute import Compute
from branchfit.settings.run import Settings


@dataclass
class Site:
    settings: Settings
    ranks: Ranks
    compute: Compute
    patience: float
    """The seconds for which a check may wait for something, and still answer in time."""
    warned: Event = field(default_factory=Event)
    """Set by the signal that Slurm sends before a job's time limit."""


class Finding(NamedTuple):
    status: Literal["ok", "skipped", "FAILED"]
    message: str
    """A failure's has the cause and the fix."""


passed = partial(Finding, "ok")
skipped = partial(Finding, "skipped")
failed = partial(Finding, "FAILED")


class Check(NamedTuple):
    name: str
    run: Callable[[Site], Finding]
    fix: str
    """For when it crashes, or gives no answer."""
    is_collective: bool = False
    """Whether the ranks exchange values in it, so that one that breaks off leaves them out of step."""
