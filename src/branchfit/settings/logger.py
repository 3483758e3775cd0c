"""Where a run is tracked."""

from typing import Literal

from branchfit.spec import Spec


class LoggerSettings(Spec):
    kind: Literal["csv"] = "csv"
