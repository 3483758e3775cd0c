"""`stage=classifier`: from labelled rows to a saved head, scored beside its baselines."""

from itertools import accumulate, pairwise
from pathlib import Path

import torch
from torch import Tensor

from branchfit.console import log
from branchfit.data.corpus import tokenise
from branchfit.data.inputs import Inputs
from branchfit.data.labelled import read_splits
from branchfit.data.rows import repeat_key
from branchfit.files import digest
from branchfit.nn.readout import Readout
from branchfit.store.encoder import SavedEncoder
from branchfit.store.head import HeadDescription, SavedHead, head_path, load_head, save_head
from branchfit.tasks.base import Metrics
from branchfit.training.checkpoints import History
from branchfit.training.classifier import ClassifierModule
from branchfit.training.module import Context, StageModule
from branchfit.training.stage import Outcome, Scored, Stage
from branchfit.training.starting_point import StartingPoint
from branchfit.training.states import CachedStates, LiveStates, States
from branchfit.training.stopping import StopWatch


class ClassifierStage(Stage):
    roles = ("train", "validation", "test", "exclude")

    def __init__(self, context: Context, inputs: Inputs, pretrained: SavedEncoder | None) -> None:
        super().__init__(context, inputs, pretrained)
        settings = self.settings
        self._rows = read_splits(inputs, settings.seed)
        train = self._rows["train"]
        self._task = settings.task.fitted(train.cells)
        self._targets = {split: self._task.targets(rows.cells) for split, rows in self._rows.items()}
        log.info(", ".join(f"{len(rows):,} {split} rows" for split, rows in self._rows.items()))
        self._start = StartingPoint(context, pretrained, lambda: train.documents, digest(train.documents))
        self._warnings = [*self._start.warnings, *self._check_rows()]

        documents = [document for rows in self._rows.values() for document in rows.documents]
        self._corpus = tokenise(lambda: documents, digest(documents), self._start.tokenizer, context.cache)
        bounds = pairwise(accumulate(map(len, self._rows.values()), initial=0))
        self._splits = {split: range(*span) for split, span in zip(self._rows, bounds, strict=True)}

        torch.manual_seed(settings.seed)
        self._encoder = self._start.encoder()
        self._encoder.set_dropouts(settings.schedule.dropout.scaled(settings.schedule.drop_mult))
        self._readout = Readout(
            settings.layers, settings.head, self._encoder.widths, len(self._task.labels), settings.schedule.drop_mult
        )
        self._frozen = pretrained if settings.schedule.trains_top_group_only else None
        self._name = settings.data.label[0]

    def _check_rows(self) -> list[str]:
        found = []
        trained = set(map(repeat_key, self._rows["train"].documents))
        for split in ("validation", "test"):
            if rows := self._rows.get(split):
                if repeats := sum(repeat_key(document) in trained for document in rows.documents):
                    found.append(
                        f"{split} rows that also stand in train flatter the score: {repeats:,} of {len(rows):,}. "
                        f"Give the {split} file as data.exclude to drop them from train"
                    )
                if unseen := self._task.unseen_labels(rows.cells):
                    found.append(f"{split} {unseen}")
        for warning in found:
            log.warning(warning)
        return found

    def module(self, watch: StopWatch) -> StageModule:
        live = LiveStates(self.context, self._corpus, self._encoder, self._readout.reading)
        self._states: States = live
        if self._frozen and self.settings.schedule.cache_states:
            self._states = CachedStates(
                self.context, self._corpus, self._frozen.fingerprint, self._encoder.widths, self._readout.reading
            )
            self._states.fill(live, watch)
        module = self._module(self._states, self._readout)
        if self.settings.layers.standardise:
            module.standardise()
        return module

    def _module(self, states: States, readout: Readout) -> ClassifierModule:
        return ClassifierModule(self.context, states, readout, self._task, self._splits, self._targets)

    def save(self, folder: Path) -> None:
        encoder = self._frozen or self._start.save_trained(folder / "encoder", self._encoder)
        if self._frozen and self.settings.save.encoder:
            self._frozen.copy_to(folder / "encoder")
        description = HeadDescription(
            encoder=encoder.fingerprint,
            text=self.settings.data.text,
            label=self.settings.data.label,
            task=self._task,
            layers=self.settings.layers,
            head=self.settings.head,
        )
        save_head(head_path(folder, self._name), SavedHead(description, self._readout))

    def score(self, folder: Path, history: History) -> Outcome:
        encoder, states = self._frozen, self._states
        if encoder is None:
            encoder = SavedEncoder(folder / "encoder")
            states = LiveStates(self.context, self._corpus, encoder.load(), self._readout.reading)
        head = load_head(head_path(folder, self._name), encoder.fingerprint, self._encoder.widths)
        module = self._module(states, head.readout).to(self.context.compute.device).eval()
        with torch.no_grad(), self.context.compute.autocast():
            logits = {split: module.logits(split) for split in self._splits if split != "train"}
        metrics: Metrics = {f"{split}/rows": len(rows) for split, rows in self._rows.items()}
        metrics |= self._metrics("", logits)
        if logits and self.context.ranks.leads:
            metrics |= self._baselines(list(logits))
            self._warn_if_useless(metrics, list(logits)[-1])
        scored = [
            Scored(self._name, split, self._task, self._rows[split], self._targets[split], logits[split])
            for split in logits
        ]
        return Outcome(encoder.manifest.name, metrics, self._warnings, scored)

    def _metrics(self, prefix: str, logits: dict[str, Tensor]) -> Metrics:
        metrics: Metrics = {}
        for split, values in logits.items():
            targets = self._targets[split]
            scores = self._task.metrics(values, targets) | (
                {} if prefix else {"loss": self._task.loss(values, targets).item()}
            )
            metrics |= {f"{prefix}{split}/{name}": score for name, score in scores.items()}
        return metrics

    def _baselines(self, splits: list[str]) -> Metrics:
        # scikit-learn takes a second to import, which only rank 0 of this stage need spend.
        from branchfit.training.baselines import tfidf_logits

        constant = self._task.constant_logits(self._targets["train"])
        majority = {split: constant.expand(len(self._rows[split]), -1) for split in splits}
        scored = {split: self._rows[split].documents for split in splits}
        tfidf = tfidf_logits(self._rows["train"].documents, self._targets["train"], scored)
        return self._metrics("majority/", majority) | self._metrics("tfidf/", tfidf)

    def _warn_if_useless(self, metrics: Metrics, split: str) -> None:
        lost = [
            name
            for name in self._task.headline[:2]
            if metrics[f"{split}/{name}"] <= metrics[f"majority/{split}/{name}"]
        ]
        if lost:
            self._warnings.append(
                f"the model does not beat the majority class on {split} {' or '.join(lost)}: check the labels, "
                "label more rows, or try task.class_weights=balanced or another encoder"
            )
