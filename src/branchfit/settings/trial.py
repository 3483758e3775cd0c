"""What a sweep tells the ranks of one of its trials. It is not for users to set."""

from branchfit.spec import Spec


class Pruning(Spec):
    first_rung: int
    """Counted in validations, from 0 for the one before training."""
    eta: int


class TrialSettings(Spec):
    sweep: str
    journal: str | None = None
    """Optuna's record of the sweep. Under a W&B agent there is none."""
    number: int = 0
    metric: str = ""
    pruning: Pruning | None = None
    pruned_by_sigterm: bool = False
    """A W&B agent stops its own child with SIGTERM. Under `srun`, that signal comes from Slurm."""

    @property
    def under_agent(self) -> bool:
        return self.journal is None
