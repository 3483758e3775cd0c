"""The plan of a head that has no labelled rows: the classes' names are its only examples."""

from collections.abc import Iterable
from typing import NamedTuple

from branchfit.core.planning.setup import Setup
from branchfit.data.class_names import name_documents
from branchfit.data.head_plan import HeadPlan
from branchfit.data.labelled import Labelled, check_spelling, labelled
from branchfit.data.readers.rows import repeat_key
from branchfit.data.repeats import repeat_groups
from branchfit.data.splits import sample
from branchfit.errors import BranchFitError
from branchfit.fitting.parts.zero_shot import FEWEST_TEXTS_A_CLASS
from branchfit.fitting.pseudo_labels import draw_pool
from branchfit.store.head import check_head_name
from branchfit.tasks.cell import Cell
from branchfit.tasks.multi_label import MultiLabel
from branchfit.text.tokenizer import Document

# The classes' centres gain nothing from more.
_MOST_TEXTS = 2000


class ZeroShotPlan(NamedTuple):
    head: HeadPlan
    documents: list[Document]
    """The names, then the test rows."""
    pool: list[Document]
    texts: list[Document]
    """The unlabelled ones, also where they are too few to be a pool."""
    warnings: list[str]


def plan_from_names(setup: Setup) -> ZeroShotPlan:
    settings = setup.context.settings
    data = settings.data
    if not (settings.head.reads_class_names and settings.freezes_encoder):
        raise BranchFitError("with no labelled rows, a classifier comes from the classes' names: use experiment=auto")
    if not settings.task.has_classes or data.group or data.label[1:]:
        raise BranchFitError("the classes' names alone give one head: label some rows")
    check_head_name(data.label[0])
    has_several = isinstance(settings.task, MultiLabel)

    def cells_of(labels: Iterable[str]) -> list[Cell]:
        return [[label] if has_several else label for label in labels]

    task = settings.task.fitted(cells_of(data.classes or ()))
    names = name_documents(task.labels, data.classes)
    if not names:
        raise BranchFitError(
            "these classes' names mean nothing to an encoder: give data.classes a file of descriptions"
        )

    rows = {"train": Labelled(names, cells_of(task.labels))}
    positions = {"train": list(range(len(names)))}
    repeats = {}
    warnings = ["no row is labelled, so this model is not scored, and its probabilities are not calibrated"]
    test_table = setup.inputs.table("test", task)[0] if setup.inputs.has("test") else []
    if test_table:
        test = labelled(sample(test_table, data.test_sample or len(test_table), task, seed=0))
        check_spelling(task, test.cells)
        rows["test"] = test
        positions["test"] = list(range(len(names), len(names) + len(test)))
        repeats["test"] = repeat_groups(test.documents)
        warnings = ["no row is labelled, so this model's probabilities are not calibrated"]
        warnings += filter(None, [task.unseen_labels(test.cells)])

    test_keys = {repeat_key(row.document) for row in test_table}
    most = min(settings.self_training.rows, _MOST_TEXTS)
    texts = draw_pool(setup.inputs.documents("train", "unlabelled"), test_keys, most)
    targets = {split: task.targets(examples.cells) for split, examples in rows.items()}
    head = HeadPlan(data.label[0], data.label, None, task, rows, positions, targets, repeats, [], positions["train"])
    documents = [document for examples in rows.values() for document in examples.documents]
    fewest = FEWEST_TEXTS_A_CLASS * len(names)
    pool = texts if len(texts) >= fewest else []
    if has_several and not pool:
        raise BranchFitError(
            f"with several labels a text, the classes' names need {fewest:,} unlabelled texts or more to set a "
            f"threshold, and there are {len(texts):,}: give more, or label some rows"
        )
    if texts and not pool:
        warnings.append(f"the unlabelled texts are too few to learn from: give {fewest:,} or more, not {len(texts):,}")
    return ZeroShotPlan(head, documents, pool, texts, warnings)
