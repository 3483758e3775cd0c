"""`stage=classifier` with no labelled rows: a head from the classes' names, and any unlabelled text."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from branchfit.console import log
from branchfit.core.context import Context
from branchfit.core.steps import Steps
from branchfit.data.class_names import name_documents
from branchfit.data.corpus import tokenise
from branchfit.data.inputs import Inputs
from branchfit.data.labelled import check_spelling, labelled
from branchfit.data.readers.rows import repeat_key
from branchfit.data.repeats import repeat_groups
from branchfit.data.splits import sampled
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.evaluation.metrics import head_scores, keyed
from branchfit.files import digest
from branchfit.fitting.calibration import round_as_saved
from branchfit.fitting.parts.zero_shot import FEWEST_TEXTS_A_CLASS, fit_zero_shot
from branchfit.fitting.pseudo_labels import draw_pool
from branchfit.fitting.start import new_readout
from branchfit.run.outcome import History, Outcome, Scored
from branchfit.store.encoder import SavedEncoder
from branchfit.store.head import SavedHead, check_head_name, head_path, save_head
from branchfit.training.stage import Stage
from branchfit.training.states import cached_states, live_states, shared_logits
from branchfit.training.suitability import unsuited

# The classes' centres gain nothing from more.
_MOST_TEXTS = 2000


class ZeroShotStage(Stage):
    roles = ("train", "unlabelled", "test", "exclude")

    def __init__(self, context: Context, inputs: Inputs, pretrained: SavedEncoder | None) -> None:
        super().__init__(context, inputs, pretrained)
        settings, data = self.settings, self.settings.data
        if not (pretrained and settings.head.reads_class_names and settings.freezes_encoder):
            raise BranchFitError(
                "with no labelled rows, a classifier comes from the classes' names: use experiment=auto"
            )
        if not settings.task.self_trains or data.group or data.label[1:]:
            raise BranchFitError("the classes' names alone give one head of task=single_label: label some rows")
        check_head_name(data.label[0])
        self._saved, self._task = pretrained, settings.task.fitted(list(data.classes or ()))
        if not (names := name_documents(self._task.labels, data.classes)):
            raise BranchFitError(
                "these classes' names mean nothing to an encoder: give data.classes a file of descriptions"
            )
        test = inputs.table("test", self._task)[0] if "test" in inputs.sources else []
        known = {repeat_key(row.document) for row in test}
        self._test = labelled(
            sampled({"test": test}, data.model_copy(update={"sample": None}), self._task, 0)["test"] if test else []
        )
        check_spelling(self._task, self._test.cells)
        self._warnings = ["no row is labelled, so this model is not scored, and its probabilities are not calibrated"]
        if test:
            self._warnings = ["no row is labelled, so this model's probabilities are not calibrated"]
        pool = draw_pool(inputs.documents("train", "unlabelled"), known, min(settings.self_training.rows, _MOST_TEXTS))
        self._warnings += filter(None, [unsuited(pretrained, pool), self._task.unseen_labels(self._test.cells)])
        if 0 < len(pool) < (fewest := FEWEST_TEXTS_A_CLASS * len(names)):
            self._warnings.append(f"{len(pool):,} unlabelled texts are too few to learn from: give {fewest:,} or more")
            pool = []
        for warning in self._warnings:
            log.warning(warning)
        documents = [*names, *pool, *self._test.documents]
        self._pool = range(len(names), len(names) + len(pool))
        self._corpus = tokenise(lambda: documents, digest(documents), pretrained.tokenizer, context.cache)

    def modules(self, stop_signal: StopSignal, scratch: Path) -> Iterator[Steps]:
        """None, since nothing takes a gradient step."""
        encoder, compute = self.context.compute.open_frozen(self._saved, self.context.cache, heads_suit_int8=True)
        self.context = context = replace(self.context, compute=compute)
        classes = range(len(self._task.labels))
        readout = new_readout(self.settings.recipe, encoder.widths, self._task, torch.tensor(classes))
        self._readout = readout.to(context.compute.device).eval().requires_grad_(False)
        live = live_states(self._corpus, encoder, readout.selection, context)
        self._states = cached_states(live, self._saved.fingerprint, readout.selection, context, stop_signal)
        fit_zero_shot(readout, self._states, classes, self._pool)
        round_as_saved(readout)
        return iter(())

    def save(self, folder: Path) -> None:
        data, readout = self.settings.data, self._readout
        if self.settings.save.encoder:
            self._saved.copy_to(folder / "encoder")
        int8 = self.context.compute.precision == "int8"
        head = SavedHead.of(readout, self._task, self._saved.fingerprint, data, data.label, int8=int8)
        save_head(head_path(folder, data.label[0]), head)

    def score(self, folder: Path, history: History) -> Outcome:
        method = "a head from the classes' names" + (f" and {len(self._pool):,} unlabelled texts" if self._pool else "")
        outcome = Outcome(
            self._saved.manifest.name, {"train/rows": 0, "unlabelled/rows": len(self._pool)}, self._warnings, [], method
        )
        if self._test:
            name, targets = self.settings.data.label[0], self._task.targets(self._test.cells)
            documents = range(self._pool.stop, len(self._corpus))
            [logits] = shared_logits(self._states, documents, [self._readout], self.context.ranks)
            scores = head_scores(self._task, logits, targets, heads=1, groups=repeat_groups(self._test.documents))
            outcome.metrics |= keyed({"test": {name: scores}}, False, False)
            outcome.scored.append(Scored(name, "test", self._task, self._test, targets, logits))
        return outcome
