"""Where a run is tracked."""

from typing import Literal, Self

from pydantic import model_validator

from branchfit.spec import Spec


class LoggerSettings(Spec):
    kind: Literal["csv", "wandb"] = "csv"

    # W&B. What is null here is left to its own variables and settings.
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    offline: bool = False
    with_text: bool = False
    """Also send what holds or reveals texts: the mistakes, the report, the console's output and the model."""
    private: bool = False
    """Send numbers only: no label, column or path either."""
    artifacts: bool = True
    """Whether `with_text` includes the model."""

    @model_validator(mode="after")
    def _not_both(self) -> Self:
        if self.private and self.with_text:
            raise ValueError("logger.private=true sends only numbers: leave it out, or leave out logger.with_text")
        return self

    @property
    def sends_model(self) -> bool:
        return self.with_text and self.artifacts
