"""Which heads a run trains, and on which rows: one head for each label column, or for each group."""

from collections import Counter, defaultdict
from pathlib import Path

from branchfit.data import check, splits
from branchfit.data.class_names import name_documents
from branchfit.data.head_plan import HeadPlan
from branchfit.data.inputs import Inputs
from branchfit.data.labelled import Labelled, LabelledRow, Table, check_spelling, labelled
from branchfit.data.readers.rows import repeat_key
from branchfit.errors import BranchFitError, listing
from branchfit.settings.run import Settings
from branchfit.store.head import check_head_name, head_files, head_labels
from branchfit.tasks import TaskSpec
from branchfit.text.tokenizer import Document

_FEWEST_GROUP_ROWS = 5
_CROSS_VALIDATED_SIZES, _FOLDS = range(10, 200), 5
_MANY_ROWS, _COSTLY_FOLDS = 200, 3
_MOST_WARNINGS = 20


class HeadPlans:
    def __init__(self, settings: Settings, inputs: Inputs) -> None:
        self._settings, self._columns = settings, settings.task.head_columns(settings.data.label)
        self.named = settings.data.group is not None or len(self._columns) > 1
        """Whether metrics carry their head's name."""
        self.warnings: list[str] = []
        self.skipped: dict[str, str] = {}
        self._lost_classes = 0
        whole = self._read(inputs)
        self._known = [whole.get("test", []), *(tables := self._split(whole)).values()]
        self.training_documents = [row.document for row in tables["train"]]
        self.documents = list(dict.fromkeys(row.document for table in tables.values() for row in table))
        self._places: dict[Document, int] = {document: place for place, document in enumerate(self.documents)}
        self.heads = self._plan_groups(tables) if settings.data.group else self._plan_columns(tables)
        self.description = list(check.describe(tables, settings.task, list(self._columns)))
        self.warnings += [
            *check.warnings(tables, settings.task, settings.data.text),
            *self._unseen_labels()[:_MOST_WARNINGS],
        ]
        self.warnings += self._unscored_classes()[:_MOST_WARNINGS]

    @property
    def counts(self) -> dict[str, int]:
        """For the metrics."""
        counts = {"heads/trained": len(self.heads), "heads/skipped": len(self.skipped)} if self.named else {}
        return counts | ({"classes/lost": self._lost_classes} if self._lost_classes else {})

    def note_lost_classes(self, joined: Path | None) -> None:
        """Of the heads that these would replace: in the run's own folder, or in the model that they are to join."""
        warnings, out = [], self._settings.out
        for model in filter(None, [joined, Path(out).expanduser() / "model" if out else None]):
            files = head_files(model)
            for head in self.heads:
                old = head_labels(files[head.name]) if head.name in files and head.task.has_classes else []
                if lost := [label for label in old if label not in head.task.labels]:
                    self._lost_classes += len(lost) * (model == joined)
                    warnings.append(
                        f"the head {head.name!r} in {model} has the class {listing(lost)}, and this one would replace "
                        "it without: to teach it these rows and keep the rest, use `branchfit update`"
                    )
        self.warnings += warnings[:_MOST_WARNINGS]

    def repeat_keys(self) -> set[int]:
        """Of the rows that the run trains or is scored on, and of the test rows that `data.test_sample` left out."""
        return {repeat_key(row.document) for table in self._known for row in table}

    def _read(self, inputs: Inputs) -> dict[str, Table]:
        tables = {}
        for role in filter(inputs.sources.__contains__, ("train", "validation", "test")):
            tables[role], skipped = inputs.table(role, self._settings.task)
            self.warnings += skipped
            unused = not (self._settings.self_training_rounds or self._settings.self_training_obstacle)
            if skipped and role == "train" and unused:
                self.warnings[-1] += ". To learn from their texts, give the file as data.unlabelled (--unlabelled) too"
        tables["train"] = [row for row in tables["train"] if not inputs.excludes(row.document)]
        if not tables["train"]:
            raise BranchFitError("data.exclude leaves no row to train on: check that it names the right file")
        return tables

    def _split(self, tables: dict[str, Table]) -> dict[str, Table]:
        settings, data = self._settings, self._settings.data
        tables = splits.sampled(tables, data, settings.task, settings.seed)
        self._folds = data.folds if isinstance(data.folds, int) else 0
        if "validation" not in tables:
            rows = len(tables["train"])
            if data.holdout and settings.caches_states:
                if data.folds == "always":
                    self._folds = _FOLDS if rows < _MANY_ROWS and not settings.schedule.adapter else _COSTLY_FOLDS
                elif data.folds == "auto" and not self.named and rows in _CROSS_VALIDATED_SIZES:
                    self._folds = _COSTLY_FOLDS if settings.schedule.adapter else _FOLDS
            if not self._folds:
                held = splits.hold_out(tables["train"], data.holdout, settings.task, settings.seed)
                tables["train"], tables["validation"] = held
        return {split: tables[split] for split in ("train", "validation", "test") if tables.get(split)}

    def _plan_columns(self, tables: dict[str, Table]) -> list[HeadPlan]:
        heads = []
        for column, name in enumerate(self._columns):
            try:
                heads.append(head := self._plan(name, tables, column))
                for rows in head.rows.values():
                    check_spelling(head.task, rows.cells)
            except BranchFitError as error:
                raise BranchFitError(f"in the column {name!r}, {error}" if self.named else error) from None
        return heads

    def _plan_groups(self, tables: dict[str, Table]) -> list[HeadPlan]:
        groups: dict[str, dict[str, list[LabelledRow]]] = defaultdict(lambda: defaultdict(list))
        for split, table in tables.items():
            for row in table:
                groups[str(row.group)][split].append(row)
        heads = []
        for name, own in sorted(groups.items()):
            if len(own["train"]) < _FEWEST_GROUP_ROWS:
                self.skipped[name] = f"it has {len(own['train'])} training rows: give {_FEWEST_GROUP_ROWS} or more"
                continue
            try:
                heads.append(self._plan(name, own, column=0))
            except BranchFitError as error:
                self.skipped[name] = str(error)
        reasons = [f"the group {name!r} is skipped, as {reason}" for name, reason in self.skipped.items()]
        if not heads:
            raise BranchFitError(f"no group of data.group can be trained: {reasons[0]}")
        self.warnings += reasons[:_MOST_WARNINGS]
        if rest := list(self.skipped)[_MOST_WARNINGS:]:
            self.warnings.append(f"{len(rest):,} more groups are skipped: {', '.join(map(repr, rest))}")
        return heads

    def _plan(self, name: str, tables: dict[str, Table], column: int) -> HeadPlan:
        check_head_name(name)
        rows = {split: own for split, table in tables.items() if (own := labelled(table, column))}
        if "train" not in rows:
            raise BranchFitError("no training row has a label: fill some in, or leave the column out of data.label")
        train, group = rows["train"], self._settings.data.group
        if not any(field.strip() for document in train.documents for field in document):
            raise BranchFitError("every training row with a label has an empty text: check data.text")
        task = self._settings.task.fitted(train.cells)
        self._check_classes(task)
        folds = self._folds and splits.folds(
            train.documents, task.strata(train.cells), self._folds, self._settings.seed
        )
        lone = self._lone_rows(task, train) if folds else set()
        if len(lone) == len(train):
            folds = []
        if folds:
            rows = {"train": train, "validation": train} | rows
        return HeadPlan(
            name,
            list(self._columns.values())[column],
            (group, name) if group else None,
            task,
            rows,
            {split: [self._places[document] for document in own.documents] for split, own in rows.items()},
            {split: task.targets(own.cells) for split, own in rows.items()},
            folds or [],
            self._name_places(task),
            frozenset(lone if folds else ()),
        )

    def _lone_rows(self, task: TaskSpec, train: Labelled) -> set[int]:
        """Those whose classes have no other row. The head that leaves one out has never seen its class."""
        counts = Counter(label for cell in train.cells for label in task.classes(cell))
        lone = {
            row: own
            for row, cell in enumerate(train.cells)
            if (own := task.classes(cell)) and all(counts[label] == 1 for label in own)
        }
        if lone and not self.named:
            names = listing([label for own in lone.values() for label in own])
            self.warnings.append(
                f"only one row has the class {names}, so cross-validation cannot score it fairly: label more"
            )
        return set(lone)

    def _check_classes(self, task: TaskSpec) -> None:
        if not (named := self._settings.data.classes):
            return
        if unknown := [label for label in task.labels if label not in named]:
            raise BranchFitError(f"the label {unknown[0]!r} is not in data.classes: add it, or spell it as it is there")
        if lacking := [name for name in named if name not in task.labels and not self.named]:
            self.warnings.append(
                f"no training row has the class {listing(lacking)}, so it is never predicted: label some"
            )

    def _name_places(self, task: TaskSpec) -> list[int]:
        if not self._settings.head.reads_class_names:
            return []
        names = name_documents(task.labels, self._settings.data.classes)
        for document in names:
            if self._places.setdefault(document, len(self.documents)) == len(self.documents):
                self.documents.append(document)
        return [self._places[document] for document in names]

    def _unscored_classes(self) -> list[str]:
        warnings = []
        for head in self.heads:
            for split, rows in head.rows.items():
                found = {label for cell in rows.cells for label in head.task.classes(cell)}
                if found and (lacking := [label for label in head.task.labels if label not in found]):
                    whose = f"for {head.name!r}, " if self.named else ""
                    warnings.append(
                        f"{whose}no {split} row has the class {listing(lacking)}, so those scores say nothing of it"
                    )
        return warnings

    def _unseen_labels(self) -> list[str]:
        return [
            f"{f'for {head.name!r}, ' if self.named else ''}{split} {unseen}"
            for head in self.heads
            for split, rows in head.rows.items()
            if (unseen := head.task.unseen_labels(rows.cells))
        ]
