"""What a fit will do: its encoder, its heads with their rows and folds, and whether it trains adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from branchfit.core.context import Context
from branchfit.core.planning.automatic import why_no_adapter
from branchfit.core.planning.class_warnings import lost_class_warnings, lost_classes
from branchfit.core.planning.head_plans import HeadPlans
from branchfit.core.planning.setup import Setup
from branchfit.core.planning.starting_point import StartingPoint
from branchfit.core.planning.unlabelled import unlabelled_sample
from branchfit.core.planning.zero_shot import plan_from_names
from branchfit.core.self_training.teacher import Teacher
from branchfit.data.head_plan import HeadPlan
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.fitting.adapter import is_worth_training
from branchfit.fitting.pseudo_labels import draw_pool
from branchfit.store.encoder import SavedEncoder
from branchfit.tasks.base import Metrics
from branchfit.tasks.multi_label import MultiLabel
from branchfit.text.tokenizer import Document


@dataclass(frozen=True)
class Plan:
    context: Context
    """Its schedule has an adapter only if one is trained."""
    pretrained: SavedEncoder | None
    start: StartingPoint
    heads: list[HeadPlan]
    documents: list[Document]
    """Every text to encode, once. Heads know their rows by position in here."""
    pool: range
    """The unlabelled documents, which come last."""
    method: str
    """What is trained, in words, if there was a choice."""
    warnings: list[str]
    counts: Metrics
    description: Sequence[str] = ()
    """Lines that count the rows and classes."""
    has_labels: bool = True
    names_heads: bool = False
    """Whether metrics carry their head's name."""
    teacher: Teacher | None = None
    unlabelled_rows: int = 0
    """How many the pool is a sample of, if a hybrid head learns from it without rounds."""
    adapted: frozenset[str] = frozenset()
    """The names of the heads that get adapters."""

    @property
    def field_marker(self) -> int | None:
        """Excerpts find the fields by it. None if there is one field."""
        return self.start.tokenizer.field_marker if len(self.context.settings.data.text) > 1 else None


def make_plan(setup: Setup) -> Plan:
    """Bad input fails here, before anything is trained or written."""
    if not setup.has_labels:
        return _zero_shot_plan(setup)
    context, method = _settle_adapter(setup)
    settings = context.settings
    head_plans = HeadPlans(settings, setup.inputs)
    spec = settings.schedule.adapter
    adapted = [
        head.name for head in head_plans.heads if spec and is_worth_training(spec, head.task, len(head.rows["train"]))
    ]
    if spec and not adapted:
        method = "a head with no adapter, as many classes with few rows each do better without one"
    training = head_plans.training_documents
    start = StartingPoint(context, setup.pretrained, lambda: training, digest(training))
    warnings = head_plans.warnings
    has_only_levels = all(head.taxonomy for head in head_plans.heads)
    reads_rows = settings.reads_unlabelled_rows and not has_only_levels
    pool, unlabelled_rows = unlabelled_sample(setup, head_plans) if reads_rows else ([], 0)
    if not pool or isinstance(settings.task, MultiLabel):
        # A blank can also mean that no label applies, which that warning goes on to say.
        fate = "are learned from as unlabelled texts" if pool else "are skipped"
        warnings += [warning.replace("are skipped", fate, 1) for warning in head_plans.unlabelled_warnings]
    if settings.data.unlabelled and settings.reads_unlabelled_rows:
        if not pool:
            cause = "the heads are a taxonomy" if has_only_levels else "it adds too few texts to the labelled ones"
            warnings.append(f"data.unlabelled is not learned from, as {cause}")
    elif settings.data.unlabelled and settings.self_training.rounds == "auto" and settings.self_training_obstacle:
        warnings.append(f"data.unlabelled is not learned from, as {settings.self_training_obstacle}")
    counts: Metrics = dict(head_plans.counts)
    if setup.pretrained and not settings.save.encoder:
        joined = setup.pretrained.folder.parent
        warnings += lost_class_warnings(head_plans.heads, joined)
        lost = sum(map(len, lost_classes(head_plans.heads, joined).values()))
        counts |= {"classes/lost": lost} if lost else {}
    if settings.out:
        warnings += lost_class_warnings(head_plans.heads, Path(settings.out).expanduser() / "model")

    if settings.self_training_rounds:
        pool = _unlabelled_pool(setup, head_plans)
    teacher = None
    if pool and settings.self_training.teacher:
        teacher = Teacher(settings.self_training.teacher)
        teacher.choose_head(head_plans.heads[0], len(settings.data.text))
    documents = head_plans.documents + pool
    return Plan(
        context,
        setup.pretrained,
        start,
        head_plans.heads,
        documents,
        pool=range(len(head_plans.documents), len(documents)),
        method=method,
        warnings=warnings,
        counts=counts | ({"unlabelled/rows": len(pool)} if pool else {}),
        description=head_plans.description + [f"unlabelled: {len(pool):,} texts"] * bool(pool),
        names_heads=head_plans.named,
        teacher=teacher,
        adapted=frozenset(adapted),
        unlabelled_rows=unlabelled_rows,
    )


def _zero_shot_plan(setup: Setup) -> Plan:
    head, documents, pool, texts, warnings = plan_from_names(setup)
    context = _with_schedule(setup.context, adapter=None, cache_states=True)
    start = StartingPoint(context, setup.pretrained, lambda: texts, digest(texts))
    return Plan(
        context,
        setup.pretrained,
        start,
        [head],
        documents + pool,
        pool=range(len(documents), len(documents) + len(pool)),
        method="a head from the classes' names" + (f" and {len(pool):,} unlabelled texts" if pool else ""),
        warnings=warnings,
        counts={"train/rows": 0, "unlabelled/rows": len(pool)},
        has_labels=False,
    )


def _settle_adapter(setup: Setup) -> tuple[Context, str]:
    """What `schedule=auto` comes to, and that in words."""
    context = setup.context
    spec = context.settings.schedule.adapter
    if not spec:
        return context, ""
    obstacle = spec.optional and why_no_adapter(context.settings, setup.pretrained)
    if obstacle:
        return _with_schedule(context, adapter=None), f"a head with no adapter, as {obstacle}"
    return context, "a head with a low-rank adapter"


def _with_schedule(context: Context, **changes: object) -> Context:
    schedule = context.settings.schedule.model_copy(update=changes)
    return replace(context, settings=context.settings.model_copy(update={"schedule": schedule}))


def _unlabelled_pool(setup: Setup, head_plans: HeadPlans) -> list[Document]:
    if not setup.inputs.has("unlabelled"):
        raise BranchFitError("self_training needs text to learn from: give data.unlabelled=FILE")
    most = setup.context.settings.self_training.rows
    pool = draw_pool(setup.inputs.documents("unlabelled"), head_plans.repeat_keys(), most)
    if not pool:
        raise BranchFitError("every text of data.unlabelled is blank, excluded or labelled already: give others")
    return pool
