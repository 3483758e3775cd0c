"""`stage=classifier`: from labelled rows to saved, calibrated heads."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from branchfit.console import log
from branchfit.data.batches import in_input_order
from branchfit.data.corpus import tokenise
from branchfit.data.inputs import Inputs
from branchfit.files import digest
from branchfit.hardware import keep_freed_memory
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.heads.base import mean_state
from branchfit.nn.readout import Readout
from branchfit.store.encoder import SavedEncoder
from branchfit.store.head import HeadDescription, SavedHead, head_paths, load_head, save_head
from branchfit.store.tensors import halve_matrices
from branchfit.text.tokenizer import Document
from branchfit.training.checkpoints import History
from branchfit.training.classifier import ClassifierModule
from branchfit.training.head_plan import HeadPlan, HeadPlans
from branchfit.training.module import Context, StageModule
from branchfit.training.scorecard import Scorecard
from branchfit.training.stage import Outcome, Scored, Stage
from branchfit.training.starting_point import StartingPoint
from branchfit.training.states import CachedStates, LiveStates, States
from branchfit.training.stopping import StopWatch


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
        self._reading = settings.layers.reading(len(self._encoder.widths))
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
        settings = self.settings
        # A head starts from the same weights, whichever others the run trains.
        torch.manual_seed(settings.seed + 1)
        outputs = len(plan.task.labels)
        readout = Readout(settings.layers, settings.head, self._encoder.widths, outputs, settings.schedule.drop_mult)
        readout.calibrate(*plan.task.starting_affine(plan.targets["train"]))
        return readout

    def module(self, watch: StopWatch) -> StageModule:
        states: States
        if self._frozen and self.settings.caches_states:
            live = self._frozen_states(self._frozen, self._encoder)
            states = CachedStates(
                self.context, self._corpus, self._frozen.fingerprint, self._encoder.widths, self._reading
            )
            states.fill(live, watch)
        else:
            if self.context.compute.device.type == "cpu":
                keep_freed_memory()
            states = LiveStates(self.context, self._corpus, self._encoder, self._reading)
        self._module = self._new_module(states)
        if self.settings.layers.standardise:
            self._module.standardise()
        return self._module

    def _new_module(self, states: States) -> ClassifierModule:
        return ClassifierModule(self.context, states, self._plans.heads, self._new_readout)

    def _frozen_states(self, saved: SavedEncoder, encoder: Encoder) -> LiveStates:
        """From here on the run reads as `predict` will."""
        compute = self.context.compute.prepare_frozen(encoder, saved.manifest.vocab_size)
        log.info(f"The frozen encoder runs on {compute.device} in {compute.precision}")
        self.context = replace(self.context, compute=compute)
        return LiveStates(self.context, self._corpus, encoder, self._reading)

    def settle(self) -> None:
        """Round the heads as their files will, then fit calibrations and thresholds to the held-out rows."""
        self._module.heads.load_state_dict(halve_matrices(self._module.heads.state_dict()))
        held_out = self._logits("validation")
        for plan in self._plans.heads:
            logits = held_out.get(plan.name, torch.zeros(0, len(plan.task.labels)))
            targets = plan.targets.get("validation", plan.targets["train"][:0])
            scale, shift = plan.task.calibration(logits, targets)
            for readout in self._module.readouts[plan.name]:
                readout.calibrate(scale, shift)
            if len(targets):
                plan.task = plan.task.tuned(logits * scale + shift, targets)

    def _logits(self, split: str) -> dict[str, Tensor]:
        with torch.no_grad(), self.context.compute.autocast():
            return self._module.to(self.context.compute.device).eval().logits(split)

    @torch.no_grad()
    def _mean_states(self, documents: Sequence[int]) -> Tensor:
        states, means = self._module.states, []
        for piece in (grouped := states.pieces(documents)):
            with self.context.compute.autocast():
                layers, mask = states([documents[at] for at in piece])
            means.append(mean_state(torch.cat(layers, -1).float(), mask).cpu())
        return in_input_order(means, grouped)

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
        card, scored = Scorecard(self._plans, self.settings.baselines, self._mean_states), []
        for plan in self._plans.heads if self.context.ranks.leads else ():
            own = {split: by_head[plan.name] for split, by_head in logits.items() if plan.name in by_head}
            card.add(plan, own)
            folds = zip(plan.folds, self._module.readouts[plan.name][1:], strict=True)
            by_row = {"validation": {row: readout for rows, readout in folds for row in rows}, "test": {}}
            scored += [
                Scored(plan.name, at, plan.task, plan.rows[at], plan.targets[at], own[at], by_row[at]) for at in own
            ]
        warnings = [*self._start.warnings, *self._plans.warnings, *card.warnings()]
        return Outcome(encoder.manifest.name, card.metrics(), warnings, scored)
