"""What every part of a stage needs to know: the settings, its rank and its device."""

from dataclasses import dataclass
from pathlib import Path

from branchfit.cache import cache_folder
from branchfit.distributed.ranks import Ranks
from branchfit.features.compute import Compute
from branchfit.settings.run import Settings


@dataclass(frozen=True)
class Context:
    settings: Settings
    ranks: Ranks
    compute: Compute

    @property
    def cache(self) -> Path:
        return cache_folder(self.settings.cache)
