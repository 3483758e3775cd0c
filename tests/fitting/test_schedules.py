import csv

import pytest
import torch
from support.runs import SHORT_LM, train

from branchfit.fitting.phases import one_cycle, plan_phases, slanted_triangular
from branchfit.settings.compose import compose_settings
from branchfit.training.engine import loop
from branchfit.training.engine.module import StageModule

GRADUAL = compose_settings(["schedule=gradual", "schedule.lr=0.02", "schedule.epochs=10"]).schedule


def test_slanted_triangular():
    shares = [slanted_triangular(progress)[0] for progress in (0, 0.05, 0.1, 0.55, 1)]
    assert shares == pytest.approx([1 / 32, 33 / 64, 1, 33 / 64, 1 / 32])


def test_one_cycle_is_torchs():
    optimizer = torch.optim.Adam([torch.zeros(1)])
    reference = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1, total_steps=1000, base_momentum=0.7, max_momentum=0.8, final_div_factor=4000
    )
    for step in range(1000):
        group = optimizer.param_groups[0]
        assert one_cycle((step + 0.5) / 1000) == pytest.approx((group["lr"], group["betas"][0]), abs=0.003)
        optimizer.step()
        reference.step()


def test_the_gradual_recipe_is_the_articles():
    phases = plan_phases(GRADUAL, steps_per_epoch=42, groups=5, max_steps=None)
    assert [(len(phase.steps), phase.groups) for phase in phases] == [(42, 1), (42, 2), (42, 3), (420, 5)]
    assert [phase.peak_rate for phase in phases] == pytest.approx([0.02, 0.01, 0.005, 0.001])


@pytest.mark.parametrize("max_steps", [1, 2, 3, 7, 13, 1000])
def test_max_steps_is_the_whole_runs_length(max_steps):
    phases = plan_phases(GRADUAL, steps_per_epoch=42, groups=5, max_steps=max_steps)
    assert [step for phase in phases for step in phase.steps] == list(range(max_steps))


@pytest.mark.parametrize(
    ("arguments", "moving"),
    [
        (["schedule=gradual"], [[4], [3, 4], [2, 3, 4], [0, 1, 2, 3, 4]]),
        (["schedule=full"], [[0, 1, 2, 3, 4]]),
        (["schedule.cache_states=false"], [[4]]),
        (["stage=finetune", *SHORT_LM], [[3], [0, 1, 2, 3]]),
    ],
)
def test_frozen_groups_do_not_move(tmp_path, monkeypatch, tiny_lm, arguments, moving):
    snapshots = []

    def snapshot(module):
        snapshots.append([torch.nn.utils.parameters_to_vector(group).detach() for group in module.steps.layer_groups()])

    def between_snapshots(module, callback, outputs, train_phase=loop._train_phase):
        snapshot(module)
        train_phase(module, callback, outputs)
        snapshot(module)

    monkeypatch.setattr(loop, "_train_phase", between_snapshots)
    train(tmp_path, f"pretrained={tiny_lm}", "schedule.epochs=1", *arguments)
    moved = [
        [group for group in range(len(before)) if not torch.equal(before[group], after[group])]
        for before, after in zip(snapshots[::2], snapshots[1::2], strict=True)
    ]
    assert moved == moving


def test_the_optimisers_rates_follow_the_formula_and_are_logged(tmp_path, monkeypatch, tiny_lm):
    used = []

    def note(module, optimizer):
        rate_of = {id(weight): group["lr"] for group in optimizer.param_groups for weight in group["params"]}
        used.append([rate_of[id(group[0])] for group in module.steps.layer_groups()])

    monkeypatch.setattr(StageModule, "on_before_optimizer_step", note)
    schedule = ["schedule=full", "schedule.lr=0.01", "schedule.lr_decay=2.6", "schedule.shape=slanted_triangular"]
    train(tmp_path, f"pretrained={tiny_lm}", *schedule, "trainer.max_steps=10")
    tops = [0.01 * slanted_triangular((step + 0.5) / 10)[0] for step in range(10)]
    assert used == [pytest.approx([top / 2.6**depth for depth in (4, 3, 2, 1, 0)]) for top in tops]
    with (tmp_path / "history.csv").open() as file:
        logged = [float(row["value"]) for row in csv.DictReader(file) if row["metric"] == "lr/group_4"]
    assert logged == pytest.approx(tops)
