"""What every part of a stage needs to know: the settings, its rank and its device."""

from dataclasses import dataclass
from pathlib import Path

from branchfit.cache import cache_folder
from branchfit.data.repeats import Grouping, repeat_groups
from branchfit.distributed.ranks import Ranks
from branchfit.features.compute import Compute
from branchfit.settings.run import Settings


@dataclass(frozen=True)
class Context:
    settings: Settings
    ranks: Ranks
    compute: Compute
    grouping: Grouping = repeat_groups
    """Which rows share a fold. A run that an earlier release began must keep its own."""

    @property
    def cache(self) -> Path:
        return cache_folder(self.settings.cache)
