"""Where a run is tracked."""

from typing import Literal

from branchfit.spec import Spec


class LoggerSettings(Spec):
    kind: Literal["csv", "wandb"] = "csv"

    # W&B. What is null here is left to its own variables and settings.
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    offline: bool = False
    private: bool = False
    """Send numbers only: no text, label, column, path, console output or model."""
    artifacts: bool = True
