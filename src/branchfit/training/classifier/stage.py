"""`stage=classifier`: from labelled rows to saved, calibrated heads."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from branchfit.console import log
from branchfit.data.corpus import tokenise
from branchfit.data.head_plan import HeadPlan
from branchfit.data.inputs import Inputs
from branchfit.distributed.stop_signal import StopSignal
from branchfit.evaluation.evaluator import Evaluator
from branchfit.features.pooling import mean_states
from branchfit.features.states import LiveStates, States
from branchfit.files import digest
from branchfit.fitting.calibration import calibrate, round_as_saved
from branchfit.fitting.start import new_readout
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.readout import Readout
from branchfit.run.outcome import History, Outcome, Scored
from branchfit.store.encoder import SavedEncoder
from branchfit.store.head import HeadDescription, SavedHead, head_paths, load_head, save_head
from branchfit.text.tokenizer import Document
from branchfit.training.classifier.module import ClassifierModule
from branchfit.training.classifier.planning import HeadPlans
from branchfit.training.context import Context
from branchfit.training.engine.memory import keep_freed_memory
from branchfit.training.engine.module import StageModule
from branchfit.training.stage import Stage
from branchfit.training.starting_point import StartingPoint
from branchfit.training.states import cached_states, live_states


class ClassifierStage(Stage):
    roles: ClassVar[tuple[str, ...]] = ("train", "validation", "test", "exclude")

    def __init__(self, context: Context, inputs: Inputs, pretrained: SavedEncoder | None) -> None:
        super().__init__(context, inputs, pretrained)
        settings = self.settings
        self._plans = plans = HeadPlans(settings, inputs)
        train = plans.training_documents
        self._start = StartingPoint(context, pretrained, lambda: train, digest(train))
        torch.manual_seed(settings.seed)
        self._encoder = self._start.encoder()
        self._encoder.set_dropouts(settings.schedule.dropout.scaled(settings.schedule.drop_mult))
        self._selection = settings.layers.selection(len(self._encoder.widths))
        self._frozen = pretrained if settings.freezes_encoder else None
        if settings.data.unlabelled and settings.self_training.rounds == "auto" and settings.self_training_obstacle:
            plans.warnings.append(f"data.unlabelled is not learned from, as {settings.self_training_obstacle}")
        for line in plans.description:
            log.info(line)
        for warning in plans.warnings:
            log.warning(warning)
        documents = plans.documents + self._further_documents()
        self._corpus = tokenise(lambda: documents, digest(documents), self._start.tokenizer, context.cache)

    def _further_documents(self) -> list[Document]:
        """Those to encode beside the labelled rows."""
        return []

    def _new_readout(self, plan: HeadPlan) -> Readout:
        return new_readout(self.settings.recipe, self._encoder.widths, plan.task, plan.targets["train"])

    def module(self, stop_signal: StopSignal) -> StageModule:
        states: States
        if self._frozen and self.settings.caches_states:
            live = self._frozen_states(self._frozen, self._encoder)
            states = cached_states(live, self._frozen.fingerprint, self._selection, self.context, stop_signal)
        else:
            if self.context.compute.device.type == "cpu":
                keep_freed_memory()
            states = live_states(self._corpus, self._encoder, self._selection, self.context)
        self._module = self._new_module(states)
        self._module.standardise()
        return self._module

    def _new_module(self, states: States) -> ClassifierModule:
        return ClassifierModule(self.context, states, self._plans.heads, self._new_readout)

    def _frozen_states(self, saved: SavedEncoder, encoder: Encoder) -> LiveStates:
        """From here on the run reads as `predict` will."""
        compute = self.context.compute.prepare_frozen(encoder, saved.manifest.vocab_size)
        log.info(f"The frozen encoder runs on {compute.device} in {compute.precision}")
        self.context = replace(self.context, compute=compute)
        return live_states(self._corpus, encoder, self._selection, self.context)

    def calibrate(self) -> None:
        """Round the heads as their files will, then fit calibrations and thresholds to the held-out rows."""
        round_as_saved(self._module.heads)
        held_out = self._logits("validation")
        for plan in self._plans.heads:
            logits = held_out.get(plan.name, torch.zeros(0, len(plan.task.labels)))
            targets = plan.targets.get("validation", plan.targets["train"][:0])
            plan.task = calibrate(self._module.readouts[plan.name], plan.task, logits, targets)

    def _logits(self, split: str) -> dict[str, Tensor]:
        return self._module.to(self.context.compute.device).eval().logits(split)

    def save(self, folder: Path) -> None:
        encoder = self._frozen or self._start.save_trained(folder / "encoder", self._encoder)
        if self._frozen and self.settings.save.encoder:
            self._frozen.copy_to(folder / "encoder")
        paths = head_paths(folder, self._module.readouts)
        for plan in self._plans.heads:
            description = HeadDescription(
                encoder=encoder.fingerprint,
                text=self.settings.data.text,
                label=plan.columns,
                group=plan.group,
                task=plan.task,
                layers=self.settings.layers,
                head=self.settings.head,
            )
            save_head(paths[plan.name], SavedHead(description, self._module.readouts[plan.name][0]))

    def score(self, folder: Path, history: History) -> Outcome:
        encoder = self._frozen or SavedEncoder(folder / "encoder")
        if not self.settings.caches_states:
            self._module.states = self._frozen_states(encoder, encoder.load())
        for name, path in head_paths(folder, self._module.readouts).items():
            saved = load_head(path, encoder.fingerprint, self._encoder.widths)
            self._module.readouts[name][0].load_state_dict(saved.readout.state_dict())
        logits = {split: self._logits(split) for split in ("validation", "test")}
        means = partial(mean_states, self._module.states, selection=self._selection)
        evaluator, scored = Evaluator(self._plans.heads, self._plans.named, self.settings.baselines, means), []
        for plan in self._plans.heads if self.context.ranks.is_global_zero else ():
            own = {split: by_head[plan.name] for split, by_head in logits.items() if plan.name in by_head}
            evaluator.add(plan, own)
            folds = zip(plan.folds, self._module.readouts[plan.name][1:], strict=True)
            by_row = {"validation": {row: readout for rows, readout in folds for row in rows}, "test": {}}
            scored += [
                Scored(plan.name, at, plan.task, plan.rows[at], plan.targets[at], own[at], by_row[at]) for at in own
            ]
        warnings = [*self._start.warnings, *self._plans.warnings, *evaluator.warnings()]
        return Outcome(encoder.manifest.name, evaluator.metrics() | self._plans.counts, warnings, scored)
