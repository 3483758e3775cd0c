"""A comparison's runs, shared among any number of processes that see its folder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from branchfit.console import log
from branchfit.distributed.placement import launched_ranks
from branchfit.distributed.ranks import Ranks
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.experiments.compare.file import OWN_KEYS, ComparisonFile, LabelCount
from branchfit.experiments.compare.paired import Scores
from branchfit.experiments.trial import key_of, last_wins, sharing_encoder
from branchfit.experiments.yaml_file import read_yaml
from branchfit.locks import locked
from branchfit.run.folder import RunFolder
from branchfit.run.stop import Stop, Stopped
from branchfit.settings.compose import compose_settings
from branchfit.settings.run import BASELINES, Settings
from branchfit.tasks.base import Metrics
from branchfit.tracking.selection import check_trackers
from branchfit.training.launch import locate, requeue_or_advise, train

# The settings that decide which rows a run learns from and is scored on.
_ROWS = {"source", "language", "sheet", "train", "validation", "test", "exclude", "label", "group"}
_ROWS |= {"test_sample", "holdout"}


@dataclass(frozen=True)
class Cell:
    """One run."""

    configuration: str
    labels: LabelCount
    seed: int
    tried: int
    """Its place in `tune`."""

    def __str__(self) -> str:
        return f"{self.configuration}, {self.labels} labels, seed {self.seed}"


class Comparison:
    def __init__(
        self, path: Path, overrides: Sequence[str], seeds: int | None = None, metric: str | None = None
    ) -> None:
        """Checks the file and every configuration's settings. Nothing is trained yet."""
        self.name = path.stem
        self.file = _amended(read_yaml(path, ComparisonFile, "comparison", "sweeps/comparisons"), overrides, seeds)
        self._shared = [word for word in (*self.file.overrides, *overrides) if key_of(word) not in OWN_KEYS]
        names, tried = self.file.configurations, range(len(self.file.tune))
        self._settings = {(name, at): self._compose(path, name, at) for name in names for at in tried}
        self.settings = self._settings[next(iter(names)), 0]
        self.folder = Path(self.settings.out or f"runs/compare-{self.name}").expanduser()
        self.metric = metric or self.file.metric or self.settings.task.headline[0]
        self._check(path)
        self._baselines = self._assign_baselines()
        self._folders: dict[Cell, RunFolder] = {}

    def _compose(self, path: Path, name: str, tried: int) -> Settings:
        words = last_wins(["save.report=false", *self._shared, *self.file.configurations[name], *self.file.tune[tried]])
        try:
            settings = compose_settings(words)
        except BranchFitError as error:
            raise BranchFitError(f"{path}, in {name!r}: {error}") from None
        return settings if "save.encoder" in map(key_of, words) else sharing_encoder(settings)

    def _check(self, path: Path) -> None:
        first = self.settings
        if (ranks := launched_ranks(first.trainer)) and ranks.world_size > 1:
            raise BranchFitError("a comparison starts its own runs: share it out with slurm/compare.sbatch, not srun")
        for (name, _), own in self._settings.items():
            if own.stage != "classifier":
                raise BranchFitError(f"{path} compares classifiers: train language models first, and name them in it")
            ours, theirs = (_rows(settings) for settings in (first, own))
            if differing := sorted(key for key in ours if ours[key] != theirs[key]):
                raise BranchFitError(f"{path}: {name!r} has its own {differing[0]}, and all must share one: move it")
            if self.file.tune[1:] and not (own.data.holdout or own.data.validation or isinstance(own.data.folds, int)):
                raise BranchFitError(f"{path}: tune chooses on validation rows, so {name!r} needs a data.holdout")
        if self.metric not in first.task.headline:
            raise BranchFitError(f"{path}: metric {self.metric!r} is unknown: use {', '.join(first.task.headline)}")
        if not (first.data.test or (first.data.source and not first.data.train)):
            raise BranchFitError("a comparison is scored on test rows: give data.test=FILE")

    def _assign_baselines(self) -> dict[str, list[str]]:
        """Each is fitted once for a sample: TF-IDF by the first configuration, mean pooling by each encoder's first."""
        assigned: dict[str, list[str]] = {name: [] for name in self.file.configurations}
        assigned[next(iter(assigned))].append("tfidf")
        wanted = self.settings.baselines if "baselines" in map(key_of, self._shared) else tuple(BASELINES)
        encoders = set()
        for name, own in assigned.items():
            settings = self._settings[name, 0]
            if settings.freezes_encoder and (key := (settings.pretrained, settings.layers)) not in encoders:
                encoders.add(key)
                own.append("mean_pool")
        return {name: [baseline for baseline in own if baseline in wanted] for name, own in assigned.items()}

    def cells(self) -> Iterator[Cell]:
        """Sample by sample, so that an unfinished comparison is still paired."""
        file = self.file
        for seed, labels, name, tried in product(file.seeds, file.labels, file.configurations, range(len(file.tune))):
            yield Cell(name, labels, seed, tried)

    def _settings_of(self, cell: Cell) -> Settings:
        own = self._settings[cell.configuration, cell.tried]
        changes = {
            "seed": cell.seed,
            "data": own.data.model_copy(update={"sample": None if cell.labels == "all" else cell.labels}),
            "baselines": () if cell.tried else tuple(self._baselines[cell.configuration]),
        }
        return own.model_copy(update=changes | {"out": str(self.folder / "runs"), "subfolder": True})

    def run_folder(self, cell: Cell) -> RunFolder:
        """Named by its settings and data, so an edited file reuses the runs that still apply."""
        if cell not in self._folders:
            self._folders[cell] = locate(self._settings_of(cell)).folder
        return self._folders[cell]

    def run(self) -> int:
        """Train every run that is neither finished nor in another process's hands. Gives their number."""
        check_trackers(self.settings)
        cells, stop_signal = list(self.cells()), StopSignal(Ranks(), self.settings.trainer.max_time)
        with stop_signal.listening(Stop.REQUEUE):
            # A missing encoder or file is named now, not hours in.
            for cell in cells[: len(self._settings) * len(self.file.labels)]:
                self.run_folder(cell)
            (self.folder / "runs").mkdir(parents=True, exist_ok=True)
            return sum(self._train(cell, f"{at:,} of {len(cells):,}", stop_signal) for at, cell in enumerate(cells, 1))

    def _train(self, cell: Cell, place: str, stop_signal: StopSignal) -> bool:
        folder = self.run_folder(cell)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(folder.path.with_name(f".{folder.name}.lock"), timeout=0))
            except TimeoutError:
                return False
            if not folder.finished:
                if reason := stop_signal.agree()[0]:
                    requeue_or_advise(self.folder, reason)
                    raise Stopped(reason)
                log.info(f"Run {place}: {cell}")
                train(self._settings_of(cell), stop_signal)
                return True
        return False

    def all_labels(self) -> int:
        """How many rows `all` stands for."""
        finished = (self.run_folder(cell) for cell in self.cells() if cell.labels == "all")
        metrics = json.loads(next(folder for folder in finished if folder.finished).metrics.read_bytes())
        return int(metrics["train/rows"] + (0 if "validation/folds" in metrics else metrics.get("validation/rows", 0)))

    def unfinished(self) -> int:
        return sum(not self.run_folder(cell).finished for cell in self.cells())

    def scores(self) -> Scores:
        """Of the samples on which every configuration has finished."""
        file, key = self.file, f"test/{self.metric}"
        scores: Scores = {}
        for labels, seed in product(file.labels, file.seeds):
            tries = {
                name: [self.run_folder(Cell(name, labels, seed, tried)) for tried in range(len(file.tune))]
                for name in file.configurations
            }
            if not all(folder.finished for folders in tries.values() for folder in folders):
                continue
            found = {name: [json.loads(one.metrics.read_bytes()) for one in own] for name, own in tries.items()}
            if key not in next(iter(found.values()))[0]:
                raise BranchFitError(f"the runs in {self.folder} have no {key}: give test rows, or another metric")
            row = {name: min(own, key=_validation_loss)[key] for name, own in found.items()}
            for name, baselines in self._baselines.items():
                for baseline in baselines:
                    if (score := found[name][0].get(f"{baseline}/{key}")) is not None:
                        row[self._baseline_title(baseline, name)] = score
            for name, score in row.items():
                scores.setdefault(labels, {}).setdefault(name, {})[seed] = score
        return scores

    def _baseline_title(self, baseline: str, configuration: str) -> str:
        several = sum(baseline in own for own in self._baselines.values()) > 1
        return f"({BASELINES[baseline]}, as {configuration} reads)" if several else f"({BASELINES[baseline]})"


def _amended(file: ComparisonFile, overrides: Sequence[str], seeds: int | None) -> ComparisonFile:
    """`data.sample=N` and `seed=N` on the command line stand for the file's labels and seeds."""
    if void := sorted(set(map(key_of, overrides)) & file.varied_keys):
        raise BranchFitError(f"{void[0]} is what this comparison varies: edit its file, or leave the override out")
    own = [word for word in overrides if key_of(word) in OWN_KEYS]
    given, changes = compose_settings(own), dict[str, Any]()
    if "data.sample" in map(key_of, own):
        changes["labels"] = (given.data.sample or "all",)
    if seeds or "seed" in map(key_of, own):
        changes["seeds"] = tuple(range(given.seed, given.seed + (seeds or 1)))
    return file.model_copy(update=changes)


def _rows(settings: Settings) -> dict[str, object]:
    shared = {f"data.{key}": value for key, value in settings.data.model_dump(include=_ROWS).items()}
    return shared | {"task": settings.task.kind, "out": settings.out}


def _validation_loss(metrics: Metrics) -> float:
    return metrics.get("validation/loss", 0)
