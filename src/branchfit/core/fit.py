"""`fit`, in memory. The command, `branchfit.fit`, the estimator and the labelling page all call it.

It changes nothing that it is given and draws from generators of its own, so any number can run at once in threads.
"""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from branchfit import console
from branchfit.core.learner import Learner
from branchfit.core.loop import take_steps
from branchfit.core.planning.plan import Plan
from branchfit.core.reader import Reader
from branchfit.core.store import MemoryStore
from branchfit.inference.classifier import Classifier
from branchfit.run.outcome import History, Outcome
from branchfit.store.encoder import SavedEncoder
from branchfit.store.head import SavedHead


@dataclass(frozen=True)
class Fitted:
    encoder: SavedEncoder
    heads: dict[str, SavedHead]
    outcome: Outcome
    history: History
    reader: Reader
    """With the encoder open, as `predict` would open it."""

    def classifier(self) -> Classifier:
        context = self.reader.context
        scores = self.outcome.metrics
        return Classifier.of(self.encoder, self.heads, context.compute, scores, self.reader.encoder, context.cache)


def fit(plan: Plan, progress: console.Progress = console.progress) -> Fitted:
    learner = Learner(plan, plan.start.tokenizer.encode(plan.documents))
    history = take_steps(learner.steps(MemoryStore(progress)), progress)
    learner.finish()
    encoder = learner.frozen_encoder or _trained_encoder(learner)
    heads = learner.saved_heads(encoder)
    outcome = learner.score(encoder)
    return Fitted(encoder, heads, outcome, history, learner.reader)


def _trained_encoder(learner: Learner) -> SavedEncoder:
    """Its fingerprint is that of its files."""
    with TemporaryDirectory() as folder:
        return learner.save_trained_encoder(Path(folder, "encoder")).in_memory()
