"""A fit under way. Whoever drives it takes its `steps`, and then asks it to `finish`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from branchfit.console import log
from branchfit.core.adapter_steps import AdapterSteps
from branchfit.core.finishing import add_classes_from_names, calibrate_heads, fit_parts, summary_of
from branchfit.core.head_steps import HeadSteps
from branchfit.core.heads import Head
from branchfit.core.learned_rows import learned_rows_of
from branchfit.core.planning.estimate import time_estimate
from branchfit.core.planning.long_texts import read_tokens
from branchfit.core.planning.plan import Plan
from branchfit.core.reader import Reader
from branchfit.core.scoring import score_heads
from branchfit.core.self_training.check import Verdict, keep_better_head
from branchfit.core.self_training.steps import SelfTrainingSteps
from branchfit.core.steps import Steps
from branchfit.core.store import StateStore
from branchfit.core.taxonomy import joined_validation
from branchfit.core.unlabelled import learn_from_unlabelled, share_of_neighbours, with_shares_of_all_rows
from branchfit.errors import BranchFitError
from branchfit.features.states import States, Tokens
from branchfit.fitting.adapter import adapted_layers, finish_adapter, has_many_rows
from branchfit.fitting.calibration import round_as_saved
from branchfit.fitting.parts.zero_shot import fit_zero_shot
from branchfit.fitting.schedule import AdapterSpec
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.encoders.compiled import CompiledEncoder
from branchfit.nn.randomness import global_generators_kept
from branchfit.run.outcome import Outcome
from branchfit.store.encoder import SavedEncoder
from branchfit.store.head import SavedHead


class Learner:
    heads: list[Head]
    states: States
    """The encoder's own, without an adapter."""

    def __init__(self, plan: Plan, tokens: Tokens) -> None:
        """`tokens` are those of the plan's documents."""
        self.plan = plan
        self.settings = plan.context.settings
        tokens, self._excerpts = read_tokens(plan, tokens)
        if self.settings.head.has_linear_terms and self.settings.caches_states:
            log.info(time_estimate(plan, tokens))
        self.reader = _open_encoder(plan, tokens)
        schedule = self.settings.schedule
        encoder = self.reader.encoder
        encoder.set_dropouts(schedule.dropout.scaled(schedule.drop_mult))
        self._selection = self.settings.layers.selection(len(encoder.widths))
        if schedule.adapter and not encoder.adapter_targets(self._selection):
            raise BranchFitError(
                "this architecture's attention has no matrix that an adapter knows: use schedule=head_only"
            )
        for line in plan.description:
            log.info(line)
        if self._excerpts:
            log.info(f"Of a long text, the model reads the {self._excerpts.tokens:,} tokens with the most evidence")
        for warning in plan.warnings:
            log.warning(warning)
        self._head_steps: HeadSteps | None = None
        self._verdict = Verdict({}, [])
        learning = plan.heads if plan.unlabelled_rows else ()
        self._neighbours_shares = {head.name: share_of_neighbours(head, plan.pool) for head in learning}

    def steps(self, store: StateStore) -> Iterator[Steps]:
        """The adapters' steps, if there are any, and then the heads'. Take each before asking for the next."""
        plan = self.plan
        context = self.reader.context
        taught = plan.teacher.logits(plan.documents[plan.pool.start :], context, store) if plan.teacher else None
        spec = self.settings.schedule.adapter if plan.adapted else None
        reader = self.reader
        shared_depth = self._depth_under_adapter(spec) if spec else 0
        if shared_depth:
            reader = replace(reader, encoder=reader.encoder.sharing_lower_layers(shared_depth))
        if self.settings.caches_states:
            log.info(f"The frozen encoder runs on {context.compute.device} in {context.compute.precision}")
            self.states = reader.stored(self._selection, store, self._read_without_adapter())
        else:
            self.states = reader.live(self._selection)
        self.heads = [Head.new(head_plan, self.settings.recipe, self.states) for head_plan in plan.heads]
        if not plan.has_labels:
            return
        if spec:
            lower = None
            if shared_depth and isinstance(reader.encoder, CompiledEncoder):
                lower = reader.stored(LayerSelection((shared_depth - 1,)), store, self._training_documents())
            adapted = [head for head in self.heads if head.plan.name in plan.adapted]
            yield AdapterSteps(spec, adapted, self.reader, self.states, lower, shared_depth, plan.field_marker)
            self._read_through_adapters(spec, adapted, reader, store)
        if self.settings.self_training_rounds:
            self._head_steps = SelfTrainingSteps(context, self.states, self.heads[0], plan.pool, taught)
        else:
            self._head_steps = HeadSteps(context, self.states, self.heads)
        yield self._head_steps

    def _depth_under_adapter(self, spec: AdapterSpec) -> int:
        """No layer that a head reads lies under the adapter."""
        depth = max(self._selection.layers) + 1
        many_rows = any(has_many_rows(spec, head.training_rows) for head in self.plan.heads)
        classes = max(len(head.task.labels) for head in self.plan.heads)
        adapted = adapted_layers(spec, depth, many_rows, classes, self.settings.effort)
        return min(depth - adapted, min(self._selection.layers))

    def _training_documents(self) -> list[int]:
        return [document for head in self.plan.heads for document in (*head.documents["train"], *head.name_documents)]

    def _read_without_adapter(self) -> Sequence[int] | None:
        """The documents whose own states are needed. None stands for all."""
        plan = self.plan
        if len(plan.adapted) < len(plan.heads) or any(self._neighbours_shares.values()):
            return None
        return range(plan.pool.start) if "mean_pool" in self.settings.baselines else self._training_documents()

    def _read_through_adapters(
        self, spec: AdapterSpec, heads: Sequence[Head], reader: Reader, store: StateStore
    ) -> None:
        for head in heads:
            plan = head.plan
            for fold in head.folds:
                selection = fold.readout.selection
                assert selection.adapter is not None
                finish_adapter(selection.adapter.to(self.states.device), spec, len(fold.rows), fold.readout.outputs)
                is_saved = fold is head.folds[0]
                splits = plan.documents.values() if is_saved else [plan.documents["train"]]
                pool = self.plan.pool if is_saved or self.settings.self_training_rounds else ()
                fold.states = reader.stored(selection, store, list(chain(*splits, plan.name_documents, pool)))

    def finish(self) -> None:
        """Fit and weigh the heads' linear parts, and calibrate the heads. Every rank is asked."""
        steps = self._head_steps
        if steps is None:
            [head] = self.heads
            fit_zero_shot(
                head.readouts[0].requires_grad_(False), self.states, head.plan.task, head.plan.names, self.plan.pool
            )
            round_as_saved(head.readouts[0])
            return
        steps.to(self.states.device).eval().requires_grad_(False).zero_grad()
        if isinstance(steps, SelfTrainingSteps) and steps.has_begun:
            self._verdict = keep_better_head(steps)
        else:
            for head in self.heads:
                fit_parts(head)
            calibrate_heads(self.heads, steps.ranks)
            for head in self.heads if self.plan.unlabelled_rows else ():
                share = self._neighbours_shares[head.plan.name]
                learn_from_unlabelled(head, self.states, self.plan.pool, self.plan.unlabelled_rows, share)
        for warning in self._verdict.warnings:
            log.warning(warning)
        for head in self.heads:
            add_classes_from_names(head)

    @property
    def frozen_encoder(self) -> SavedEncoder | None:
        """None if the fit changes the encoder."""
        return self.plan.pretrained if self.settings.freezes_encoder else None

    def save_trained_encoder(self, folder: Path) -> SavedEncoder:
        return self.plan.start.save_trained(folder, self.reader.encoder)

    def saved_heads(self, encoder: SavedEncoder) -> dict[str, SavedHead]:
        """By name, once they are finished. It needs no other rank."""
        is_int8 = self.reader.context.compute.precision == "int8"
        names_emoji = self.plan.pretrained.names_emoji if self.plan.pretrained else True
        joined = joined_validation(self.heads, self.reader)
        saved = {}
        for head in map(Head.with_shifted_folds, self.heads):
            plan = head.plan
            summary = summary_of(head, self.states, joined.get(plan.name)) if self.plan.has_labels else None
            summary = summary and with_shares_of_all_rows(summary, head, self.plan.pool, self.plan.unlabelled_rows)
            saved[plan.name] = SavedHead.of(
                head.readouts[0],
                plan.task,
                encoder.fingerprint,
                self.settings.data,
                plan.columns,
                plan.group,
                summary,
                is_int8,
                names_emoji,
                plan.taxonomy,
                learned_rows_of(head, joined.get(plan.name)),
                self._excerpts,
            )
        return saved

    def score(self, encoder: SavedEncoder) -> Outcome:
        """As `predict` will read them on `encoder`. Every rank is asked."""
        if not self.settings.caches_states:
            self.reader = Reader.frozen(encoder, self.reader.tokens, self.reader.context, heads_suit_int8=False)
            self.states = self.reader.live(self._selection)
            for fold in chain.from_iterable(head.folds for head in self.heads):
                fold.states = self.states
        outcome = score_heads(self.plan, self.heads, self.reader, self.states, encoder.manifest.name)
        outcome.metrics |= self._verdict.metrics
        outcome.warnings += self._verdict.warnings
        if self.settings.data.validates_on_model_labels:
            outcome.drop_validation_scores()
        return outcome


def _open_encoder(plan: Plan, tokens: Tokens) -> Reader:
    context = plan.context
    if plan.pretrained and context.settings.caches_states:
        return Reader.frozen(plan.pretrained, tokens, context, heads_suit_int8=True)
    with global_generators_kept():
        torch.default_generator.manual_seed(context.settings.seed)
        return Reader(plan.start.encoder(), tokens, context)
