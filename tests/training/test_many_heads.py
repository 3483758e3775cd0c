import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.runs import assert_equal_weights, metrics, train, warnings_of, weights_by_rank, write_csv

import branchfit
from branchfit.fitting.head_groups import HeadGroups, HeadJob
from branchfit.nn.encoders.base import LayerSelection
from branchfit.store.head import head_files, head_paths

TEXTS = [f"{n} {('good', 'never')[n % 2]} {('film', 'the')[n // 2 % 2]}" for n in range(80)]
LEARNS = ["trainer.max_steps=60", "schedule.drop_mult=0", "layers.index=1", "data.folds=null"]


@pytest.fixture
def columns(tmp_path):
    rows = [(text, *text.split()[1:], "" if n % 3 else n % 2) for n, text in enumerate(TEXTS)]
    return write_csv(tmp_path / "columns.csv", rows, ("text", "first", "a/b", "sparse"))


@pytest.fixture
def groups(tmp_path):
    """Two users who disagree on every text, and two with too little data."""
    rows = [(text, "good" in text, "ann") for text in TEXTS] + [
        (text, "never" in text, "../<b>") for text in TEXTS[:30]
    ]
    rows += [
        ("a", "True", "few"),
        ("b", "False", "few"),
        *((text, "True", "same") for text in TEXTS[:9]),
        ("c", "True", ""),
    ]
    return write_csv(tmp_path / "groups.csv", rows, ("text", "label", "user"))


def test_each_column_gets_a_head_from_one_pass_of_the_encoder(tmp_path, tiny_lm, columns, encoded, branchfit_cli):
    data = [f"data.train={columns}", f"data.test={columns}", "data.label=[first,a/b,sparse]"]
    run = train(
        tmp_path / "run", f"pretrained={tiny_lm}", f"cache={tmp_path / 'cache'}", *data, *LEARNS, "trainer.max_steps=90"
    )
    assert len(encoded) == len(TEXTS)
    scores = metrics(run)
    assert [scores[f"test/{name}/rows"] for name in ("first", "a/b", "sparse")] == [80, 80, 27]
    assert scores["test/rows"] == 80
    assert min(scores[f"test/{name}/accuracy"] for name in ("first", "a/b", "sparse")) > 0.9
    encoded.clear()
    first = json.loads(branchfit_cli("predict", run, columns, "--precision", "fp32")[1].splitlines()[0])["heads"]
    assert len(encoded) == len(TEXTS)
    assert {name: own["label"] for name, own in first.items()} == {"first": "good", "a/b": "film", "sparse": "0"}


def test_a_head_learns_the_same_alone_as_with_others(tmp_path, tiny_lm, columns):
    shared = [f"pretrained={tiny_lm}", f"data.train={columns}", *LEARNS, "data.holdout=0", "trainer.max_steps=5"]
    runs = [train(tmp_path / str(n), *shared, f"data.label={label}") for n, label in enumerate(["a/b", "[first,a/b]"])]
    np.testing.assert_allclose(*(branchfit.load(run, head="a/b").predict_proba(TEXTS) for run in runs), atol=1e-4)


def test_each_group_gets_a_head_and_small_ones_are_reported(tmp_path, tiny_lm, groups, branchfit_cli):
    run = train(
        tmp_path / "run",
        f"pretrained={tiny_lm}",
        f"data.train={groups}",
        "data.group=user",
        *LEARNS,
        "trainer.max_steps=90",
    )
    assert sorted(head_files(run / "model")) == ["../<b>", "ann"]
    assert [branchfit.load(run, head=name).predict([TEXTS[0]]) for name in ("ann", "../<b>")] == [["True"], ["False"]]
    assert (metrics(run)["heads/trained"], metrics(run)["heads/skipped"]) == (2, 2)
    for warning in ("'few' is skipped, as it has 2 training rows", "'same' is skipped", "no group are skipped: 1"):
        assert warning in warnings_of(run)
    scores = json.loads(branchfit_cli("evaluate", run, groups)[1])
    assert (scores["test/ann/rows"], scores["test/../<b>/rows"]) == (80, 30)
    ungrouped = write_csv(tmp_path / "plain.csv", [("good", "True")])
    assert json.loads(branchfit_cli("evaluate", run, ungrouped, "--head", "ann")[1])["test/rows"] == 1


@pytest.mark.slow
def test_heads_that_take_turns_end_equal_on_two_ranks(tmp_path, tiny_lm, groups):
    first, second = weights_by_rank(
        tmp_path / "run", f"pretrained={tiny_lm}", f"data.train={groups}", "data.group=user"
    )
    assert_equal_weights(first[-1], second[-1])


def test_every_head_gets_its_epochs_spread_over_the_run():
    sizes = [400, 40, *[10] * 40]
    readouts = [SimpleNamespace(index=index, selection=LayerSelection((0,))) for index in range(len(sizes))]
    jobs = [
        HeadJob(own, None, tuple(range(size)), torch.zeros(size)) for own, size in zip(readouts, sizes, strict=True)
    ]
    head_groups = HeadGroups(jobs, batch_size=10, seed=0)
    steps = [
        [one.readout.index for _, own in head_groups.step(step) for one in own]
        for step in range(head_groups.steps_per_epoch)
    ]
    assert Counter(index for step in steps for index in step) == {index: size // 10 for index, size in enumerate(sizes)}
    assert max(map(len, steps)) == 16
    assert sum(1 in step for step in steps[: len(steps) // 2]) == 2


def test_few_rows_get_the_least_number_of_steps(tmp_path, tiny_lm, columns):
    run = train(
        tmp_path / "run",
        f"pretrained={tiny_lm}",
        f"data.train={columns}",
        "data.label=first",
        "trainer.max_steps=null",
        "data.folds=null",
    )
    assert [path.stem for path in (run / "checkpoints").iterdir()] == ["step-000000080"]


def test_names_that_differ_in_case_get_files_that_differ_on_any_disk(tmp_path):
    paths = head_paths(tmp_path, ["Ann", "ann", "Żak"])
    assert [path.stem for path in paths.values()] == ["%41nn", "ann", "%C5%BBak"]
