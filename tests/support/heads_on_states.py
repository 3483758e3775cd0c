"""A head fitted by the core on made-up states, with no encoder."""

from contextlib import nullcontext
from types import SimpleNamespace

from branchfit.core.context import Context
from branchfit.core.finishing import calibrate_heads, fit_parts
from branchfit.core.head_steps import HeadSteps
from branchfit.core.heads import Head
from branchfit.core.loop import take_steps
from branchfit.data.head_plan import HeadPlan
from branchfit.data.labelled import Labelled
from branchfit.distributed.ranks import Ranks
from branchfit.features.compute import Compute
from branchfit.settings.auto import fit_settings


def fit_on_states(states, train, task, recipe, held_out, names=(), max_steps=20):
    settings = fit_settings({})
    trainer = settings.trainer.model_copy(update={"max_steps": max_steps})
    settings = settings.model_copy(update={"head": recipe.head, "schedule": recipe.schedule, "trainer": trainer})
    splits = {"train": train, "validation": held_out}
    plan = HeadPlan(
        "label",
        ("label",),
        None,
        task,
        rows={split: Labelled([("",)] * len(rows.documents), []) for split, rows in splits.items()},
        documents={split: list(rows.documents) for split, rows in splits.items()},
        targets={split: rows.targets for split, rows in splits.items()},
        repeats={"validation": list(held_out.documents)},
        folds=[],
        names=list(names),
    )
    head = Head.new(plan, recipe, states)
    steps = HeadSteps(Context(settings, Ranks(), Compute.choose("cpu", "fp32")), states, [head])
    take_steps([steps], lambda title, total: nullcontext(lambda amount, note: None))
    steps.eval().requires_grad_(False)
    fit_parts(head)
    calibrate_heads([head], Ranks())
    return SimpleNamespace(readout=head.readouts[0], task=plan.task)
