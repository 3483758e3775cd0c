"""`stage=classifier`: from labelled rows to saved, calibrated heads."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from branchfit.console import log
from branchfit.core.context import Context
from branchfit.core.steps import Steps
from branchfit.data.corpus import tokenise
from branchfit.data.head_plan import HeadPlan
from branchfit.data.inputs import Inputs
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.evaluation.evaluator import Evaluator
from branchfit.features.pooling import mean_vectors, side_by_side
from branchfit.features.states import LiveStates, States
from branchfit.files import digest
from branchfit.fitting.adapter import AdapterJob, finish_adapter, new_adapter
from branchfit.fitting.calibration import calibrate, round_as_saved
from branchfit.fitting.examples import Examples
from branchfit.fitting.parts.hybrid import PARTS
from branchfit.fitting.schedule import AdapterSpec
from branchfit.fitting.start import new_readout
from branchfit.nn.adapter import Adapter
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.encoders.compiled import CompiledEncoder
from branchfit.nn.randomness import seed_global_generators
from branchfit.nn.readout import Readout
from branchfit.run.outcome import History, Outcome, Scored
from branchfit.store.encoder import SavedEncoder
from branchfit.store.head import SavedHead, head_paths, load_head, save_head
from branchfit.text.tokenizer import Document
from branchfit.training.automatic import why_no_adapter
from branchfit.training.classifier.adapters import AdapterModule
from branchfit.training.classifier.module import ClassifierModule
from branchfit.training.classifier.planning import HeadPlans
from branchfit.training.engine.memory import keep_freed_memory
from branchfit.training.stage import Stage
from branchfit.training.starting_point import StartingPoint
from branchfit.training.states import cached_states, live_states


class ClassifierStage(Stage):
    roles: ClassVar[tuple[str, ...]] = ("train", "validation", "test", "exclude")

    def __init__(self, context: Context, inputs: Inputs, pretrained: SavedEncoder | None) -> None:
        super().__init__(context, inputs, pretrained)
        self._method = self._choose_method()
        self._part_weights: dict[str, Tensor] = {}
        settings = self.settings
        self._plans = plans = HeadPlans(settings, inputs)
        train = plans.training_documents
        self._start = StartingPoint(context, pretrained, lambda: train, digest(train))
        seed_global_generators(context.compute.device, settings.seed)
        self._frozen = pretrained if settings.freezes_encoder else None
        if self._frozen and settings.caches_states:
            self._encoder = self._open_frozen(self._frozen, heads_suit_int8=True)
        else:
            self._encoder = self._start.encoder()
        self._encoder.set_dropouts(settings.schedule.dropout.scaled(settings.schedule.drop_mult))
        self._selection = settings.layers.selection(len(self._encoder.widths))
        if settings.schedule.adapter and not self._encoder.adapter_targets(self._selection):
            raise BranchFitError(
                "this architecture's attention has no matrix that an adapter knows: use schedule=head_only"
            )
        if settings.data.unlabelled and settings.self_training.rounds == "auto" and settings.self_training_obstacle:
            plans.warnings.append(f"data.unlabelled is not learned from, as {settings.self_training_obstacle}")
        plans.note_lost_classes(None if settings.save.encoder or not pretrained else pretrained.folder.parent)
        for line in plans.description:
            log.info(line)
        for warning in plans.warnings:
            log.warning(warning)
        documents = plans.documents + self._further_documents()
        self._corpus = tokenise(lambda: documents, digest(documents), self._start.tokenizer, context.cache)

    def _choose_method(self) -> str:
        """Settle `schedule=auto`. Gives what is trained, in words, if there was a choice."""
        if not (spec := self.settings.schedule.adapter):
            return ""
        reason = spec.optional and why_no_adapter(self.settings, self.inputs, self.pretrained)
        if not reason:
            return "a head with a low-rank adapter"
        self.settings = self.settings.model_copy(
            update={"schedule": self.settings.schedule.model_copy(update={"adapter": None})}
        )
        self.context = replace(self.context, settings=self.settings)
        return f"a head with no adapter, as {reason}"

    def _further_documents(self) -> list[Document]:
        """Those to encode beside the labelled rows."""
        return []

    def _new_readouts(self, plan: HeadPlan) -> list[Readout]:
        recipe, widths = self.settings.recipe, self._encoder.widths
        return [new_readout(recipe, widths, plan.task, plan.targets["train"]) for _ in range(1 + len(plan.folds))]

    def modules(self, stop_signal: StopSignal, scratch: Path) -> Iterator[Steps]:
        readouts = {plan.name: self._new_readouts(plan) for plan in self._plans.heads}
        states: States
        adapted: dict[Adapter | None, States] = {}
        if self._frozen and self.settings.caches_states:
            live, fingerprint = self._frozen_states(self._encoder), self._frozen.fingerprint
            states = cached_states(live, fingerprint, self._selection, self.context, stop_signal, self._read_frozen())
            if spec := self.settings.schedule.adapter:
                yield self._adapter_module(spec, readouts, states, self._frozen)
                adapted = dict(self._adapted_states(spec, readouts, fingerprint, stop_signal, scratch))
        else:
            if self.context.compute.device.type == "cpu":
                keep_freed_memory()
            states = live_states(self._corpus, self._encoder, self._selection, self.context)
        self._module = self._new_module(states, readouts, adapted)
        self._module.standardise()
        yield self._module

    def _read_frozen(self) -> Sequence[int] | None:
        """The documents whose states are needed without an adapter. None stands for all."""
        if not self.settings.schedule.adapter:
            return None
        if "mean_pool" in self.settings.baselines:
            return range(len(self._plans.documents))
        return [document for plan in self._plans.heads for document in (*plan.documents["train"], *plan.name_documents)]

    def _adapter_module(
        self, spec: AdapterSpec, readouts: dict[str, list[Readout]], frozen: States, saved: SavedEncoder
    ) -> AdapterModule:
        """Each fold gets an adapter of its own: one that had learned the rows left out would flatter every score."""
        seed, targets, jobs = self.settings.seed, self._encoder.adapter_targets(self._selection), []
        steps = self.settings.trainer.max_steps or spec.steps
        for plan in self._plans.heads:
            for readout, rows in zip(readouts[plan.name], plan.training_rows, strict=True):
                readout.read_through(adapter := new_adapter(spec, targets, seed))
                train = Examples([plan.documents["train"][row] for row in rows], plan.targets["train"][rows])
                jobs.append(AdapterJob(adapter, plan.task, train, plan.names, steps, seed))
        encoder, compute = self._encoder, self.context.compute.in_floats
        if isinstance(encoder, CompiledEncoder):
            compute = compute.prepare_frozen(encoder := saved.load(), saved.manifest.vocab_size)
        return AdapterModule(replace(self.context, compute=compute), spec, jobs, encoder, self._selection, frozen)

    def _adapted_states(
        self,
        spec: AdapterSpec,
        readouts: dict[str, list[Readout]],
        fingerprint: str,
        stop_signal: StopSignal,
        scratch: Path,
    ) -> Iterator[tuple[Adapter, States]]:
        """No other run can use them, so they are kept in this one's folder."""
        further = range(len(self._plans.documents), len(self._corpus))
        for plan in self._plans.heads:
            for number, readout in enumerate(readouts[plan.name]):
                adapter = readout.selection.adapter
                assert adapter is not None
                finish_adapter(adapter, spec, len(plan.training_rows[number]), readout.outputs)
                splits = [plan.documents["train"]] if number else plan.documents.values()
                wanted = list(chain(*splits, plan.name_documents, further))
                live = live_states(self._corpus, self._encoder, readout.selection, self.context)
                yield (
                    adapter,
                    cached_states(live, fingerprint, readout.selection, self.context, stop_signal, wanted, scratch),
                )

    def _new_module(
        self, states: States, readouts: dict[str, list[Readout]], adapted: dict[Adapter | None, States]
    ) -> ClassifierModule:
        return ClassifierModule(self.context, states, self._plans.heads, readouts, adapted)

    def _open_frozen(self, saved: SavedEncoder, heads_suit_int8: bool) -> Encoder:
        """From here on the run reads as `predict` will."""
        encoder, compute = self.context.compute.open_frozen(saved, self.context.cache, heads_suit_int8)
        self.context, self.frozen_encoder = replace(self.context, compute=compute), encoder
        return encoder

    def _frozen_states(self, encoder: Encoder) -> LiveStates:
        log.info(f"The frozen encoder runs on {self.context.compute.device} in {self.context.compute.precision}")
        return live_states(self._corpus, encoder, self._selection, self.context)

    def calibrate(self) -> None:
        self._finish_heads()
        for plan in self._plans.heads:
            if plan.from_names:
                self._module.add_classes_from_names(plan)

    def _finish_heads(self) -> None:
        self._part_weights = self._module.complete_heads(self._module.jobs)
        self._calibrate()

    def _calibrate(self) -> None:
        """Round the heads as their files will, then fit calibrations and thresholds to the held-out rows."""
        round_as_saved(self._module.heads)
        held_out = self._logits("validation")
        for plan in self._plans.heads:
            logits = held_out.get(plan.name, torch.zeros(0, len(plan.task.labels)))
            targets = plan.targets.get("validation", plan.targets["train"][:0])
            rows = plan.evidence(range(len(targets)))
            plan.task = calibrate(self._module.readouts[plan.name], plan.task, logits[rows], targets[rows])

    def _logits(self, split: str) -> dict[str, Tensor]:
        return self._module.to(self.context.compute.device).eval().logits(split)

    def save(self, folder: Path) -> None:
        encoder = self._frozen or self._start.save_trained(folder / "encoder", self._encoder)
        if self._frozen and self.settings.save.encoder:
            self._frozen.copy_to(folder / "encoder")
        paths, settings = head_paths(folder, self._module.readouts), self.settings
        int8 = self.context.compute.precision == "int8"
        for plan in self._plans.heads:
            readout, summary = self._module.readouts[plan.name][0], self._module.summary(plan)
            head = SavedHead.of(
                readout, plan.task, encoder.fingerprint, settings.data, plan.columns, plan.group, summary, int8
            )
            save_head(paths[plan.name], head)

    def score(self, folder: Path, history: History) -> Outcome:
        encoder = self._frozen or SavedEncoder(folder / "encoder")
        if not self.settings.caches_states:
            self._module.states = self._frozen_states(self._open_frozen(encoder, heads_suit_int8=False))
        for name, path in head_paths(folder, self._module.readouts).items():
            saved = load_head(path, encoder.fingerprint, self._encoder.widths)
            self._module.readouts[name][0].load_state_dict(saved.readout.state_dict())
        logits = {split: self._logits(split) for split in ("validation", "test")}

        @torch.no_grad()
        def means(documents: Sequence[int]) -> Tensor:
            return mean_vectors(self._module.states, documents, side_by_side).cpu()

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
        metrics = evaluator.metrics() | self._plans.counts
        if self._part_weights:
            weights = torch.stack(list(self._part_weights.values())).mean(0).tolist()
            metrics |= {f"parts/{part}": round(weight, 4) for part, weight in zip(PARTS, weights, strict=True)}
        training = {plan.name: plan.rows["train"] for plan in self._plans.heads}
        return Outcome(encoder.manifest.name, metrics, warnings, scored, self._method, training)
