"""Why a run ends early."""

from enum import IntEnum


class Stop(IntEnum):
    """Why a run stops early. Where ranks disagree, the highest wins."""

    TIME_LIMIT = 1
    REQUEUE = 2
    PRUNED = 3
    INTERRUPT = 4
    TERMINATE = 5

    @property
    def exit_code(self) -> int:
        """Never 0, which would release a job that waits for the finished model."""
        return {"TIME_LIMIT": 75, "REQUEUE": 138, "PRUNED": 140, "INTERRUPT": 130, "TERMINATE": 143}[self.name]


class Stopped(Exception):
    """The run has saved, and can resume."""

    def __init__(self, reason: Stop) -> None:
        self.reason = reason


STOPS_BY_EXIT_CODE = {reason.exit_code: reason for reason in Stop}
