"""The statistics of counting, on simulated predictions."""

import re

import numpy as np
import pytest
from scipy.special import expit, softmax

from branchfit.inference.counting.changes import changes_beyond_chance
from branchfit.inference.counting.estimator import Estimator
from branchfit.inference.counting.groups import Group, Grouping
from branchfit.inference.counting.tally import ErrorRate, HeldOut, Tally

NONE = np.zeros(0, int)


def simulated(random, rows, shares, skill, trained_on=None):
    """Probabilities that are calibrated for the shares it was `trained_on`, and the true classes."""
    truth = np.eye(len(shares), dtype=bool)[random.choice(len(shares), rows, p=shares)]
    evidence = skill * (skill * truth + random.normal(size=truth.shape))
    return softmax(evidence + np.log(trained_on or shares), 1), truth


def tally(predicted, truth, labelled=NONE, kind="single_label", **more):
    labelled = np.sort(labelled)
    labels = [f"class {number}" for number in range(truth.shape[1])]
    decided = predicted == predicted.max(1, keepdims=True)
    return Tally(kind, labels, predicted, decided, labelled, truth[labelled], **more)


def holds(estimate, truth):
    return (estimate.low <= truth.mean(0) + 1e-12) & (truth.mean(0) <= estimate.high + 1e-12)


def width(estimate):
    return estimate.high - estimate.low


@pytest.mark.parametrize("model", ["good", "useless", "backwards", "blind to the rare class"])
def test_intervals_hold_for_every_class_and_small_groups_however_poor_the_model(model):
    random = np.random.default_rng(0)
    predicted, truth = simulated(random, 2000, [0.6, 0.3, 0.09, 0.01], 0.01 if model == "useless" else 2.5)
    if model == "backwards":
        predicted = predicted[:, ::-1]
    if model == "blind to the rare class":
        predicted[:, 3] = 1e-6
    groups = [np.arange(30), np.arange(30, 200), np.arange(200, 2000)]
    held = []
    for _ in range(300):
        estimator = Estimator(tally(predicted, truth, random.choice(2000, 200, False)))
        held.append([holds(estimator.estimate(rows), truth[rows]) for rows in (estimator.everything, *groups)])
    # 300 draws of a true 95% give 92% or more, in all but one case in a hundred.
    assert np.mean(held, 0).min() >= 0.92 and np.mean(held) >= 0.95


def test_a_good_model_narrows_the_intervals_and_a_useless_one_does_not_widen_them():
    random = np.random.default_rng(0)
    widths = {}
    for skill in (2.0, 0.01):
        predicted, truth = simulated(random, 4000, [0.6, 0.4], skill)
        draws = [Estimator(tally(predicted, truth, random.choice(4000, 200, False))).whole for _ in range(30)]
        widths[skill] = np.mean(list(map(width, draws)))
        assert all(estimate.share.sum() == pytest.approx(1) for estimate in draws)
    alone = 2 * 1.96 * np.sqrt(0.24 / 200)
    assert widths[2.0] < alone / np.sqrt(2.5) and widths[0.01] < alone


def test_checked_rows_alone_give_a_binomial_interval():
    truth = np.eye(2, dtype=bool)[(np.arange(100_000) % 10 == 0).astype(int)]
    estimator = Estimator(tally(np.full((100_000, 2), 0.5), truth, np.arange(100) * 999, memorised=None))
    assert estimator.whole.method == "checked" and "does not record" in estimator.warnings[0]
    # For 10 of 100, Clopper and Pearson's runs from 0.049 to 0.176, and Jeffreys' from 0.053 to 0.170.
    assert [estimator.whole.low[1], estimator.whole.high[1]] == pytest.approx([0.051, 0.173], abs=0.004)


def test_a_class_that_hardly_occurs_holds_though_the_model_suspects_it_in_many_rows():
    random = np.random.default_rng(0)
    predicted, truth = simulated(random, 3000, [0.6, 0.4], 2.5)
    predicted = np.column_stack([predicted, expit(1.8 * random.normal(size=(3000, 8)) - 6.2)])
    truth = np.column_stack([truth, np.arange(3000)[:, None] == np.arange(8)])
    draws = (tally(predicted, truth, random.choice(3000, 300, False), "multi_label") for _ in range(200))
    assert np.mean([holds(Estimator(counted).whole, truth)[2:] for counted in draws]) >= 0.98


def test_a_group_with_no_checked_row_could_have_any_share_and_one_that_is_all_checked_is_exact():
    predicted, truth = simulated(np.random.default_rng(0), 500, [0.7, 0.3], 2)
    estimator = Estimator(tally(predicted, truth, np.arange(0, 500, 5)))
    unchecked = estimator.estimate(np.array([1, 2, 3]))
    assert unchecked.low.tolist() == [0, 0] and unchecked.high.tolist() == [1, 1]
    checked = estimator.estimate(np.array([0, 5, 10, 15]))
    assert checked.method == "exact" and checked.low.tolist() == checked.high.tolist() == truth[:20:5].mean(0).tolist()


def test_with_no_checked_row_moved_shares_are_corrected():
    random = np.random.default_rng(0)
    errors, plain_errors, held = [], [], []
    for _ in range(40):
        held_out = HeldOut(*simulated(random, 400, [1 / 3] * 3, 1.7))
        predicted, truth = simulated(random, 2000, [0.85, 0.1, 0.05], 1.7, trained_on=[1 / 3] * 3)
        counted = tally(predicted, truth, errors=held_out)
        estimate = Estimator(counted).whole
        errors.append(np.abs(estimate.share - truth.mean(0)))
        plain_errors.append(np.abs(counted.decided.mean(0) - truth.mean(0)))
        held.append(holds(estimate, truth))
    assert np.mean(errors) < np.mean(plain_errors) / 3 and np.mean(held) >= 0.95


@pytest.mark.parametrize("kind", ["single_label", "multi_label"])
def test_a_class_that_no_held_out_row_has_may_be_common_though_the_model_misses_it(kind):
    random = np.random.default_rng(0)
    trained_on = [0.5, 0.4999, 0.0001]
    held_out = HeldOut(*simulated(random, 400, [0.5, 0.5, 0], 1, trained_on))
    predicted, truth = simulated(random, 2000, [0.3, 0.3, 0.4], 1, trained_on)
    predicted[:, 2] = held_out.predicted[:, 2].mean()
    estimator = Estimator(tally(predicted, truth, kind=kind, errors=held_out))
    assert holds(estimator.whole, truth)[2]
    assert "no held-out row has the class 'class 2'" in estimator.warnings[0]


def test_one_codes_rise_does_not_lift_the_code_that_it_is_confused_with():
    random = np.random.default_rng(0)

    def rows(count, shares):
        truth = random.random((count, 3)) < shares
        lifts = np.array([[5, 2.5, 0], [0, 5, 0], [0, 0, 5]])
        return expit(truth @ lifts - 3.5 + random.normal(size=truth.shape)), truth

    held_out = HeldOut(*rows(600, [0.2, 0.2, 0.2]))
    predicted, truth = rows(3000, [0.7, 0.2, 0.05])
    estimate = Estimator(tally(predicted, truth, kind="multi_label", errors=held_out)).whole
    assert np.abs(predicted.mean(0) - truth.mean(0))[1] > 0.1
    assert estimate.share == pytest.approx(truth.mean(0), abs=0.03) and holds(estimate, truth).all()


def test_a_regressions_mean_with_and_without_checked_rows():
    random = np.random.default_rng(0)

    def rows(count, mean):
        truth = random.normal(mean, 10, (count, 1))
        return 50 + 0.7 * (truth - 50) + random.normal(0, 4, truth.shape), truth

    predicted, truth = rows(2000, 60)
    more = {"kind": "regression", "spread": 10}
    draws = [Estimator(tally(predicted, truth, random.choice(2000, 100, False), **more)).whole for _ in range(200)]
    assert np.mean([holds(estimate, truth) for estimate in draws]) >= 0.93
    assert np.mean(list(map(width, draws))) < 0.6 * 2 * 1.96
    unchecked = Estimator(tally(predicted, truth, errors=HeldOut(*rows(300, 50)), **more)).whole
    assert holds(unchecked, truth).all() and unchecked.share == pytest.approx(60, abs=1)


def test_a_model_that_knows_only_its_error_rate_is_wide_and_one_that_knows_nothing_bounds_nothing():
    predicted, truth = simulated(np.random.default_rng(0), 2000, [0.85, 0.15], 2, trained_on=[0.5, 0.5])
    bounded = Estimator(tally(predicted, truth, errors=ErrorRate(16, 200, [100, 100]))).whole
    assert holds(bounded, truth).all() and (width(bounded) > 0.16).all() and (width(bounded) < 0.3).all()
    assert bounded.share == pytest.approx(truth.mean(0), abs=0.02)
    assert width(Estimator(tally(predicted, truth)).whole).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("picked", "reason"),
    [("equal", "equal numbers"), ("one class", "far (more|less) often"), ("hardest", "less sure")],
)
def test_rows_that_are_plainly_no_random_sample_count_only_for_themselves(picked, reason):
    random = np.random.default_rng(0)
    shares = [0.8, 0.2] if picked != "hardest" else [0.5, 0.5]
    predicted, truth = simulated(random, 3000, shares, 1.5)
    labelled = {
        "equal": np.concatenate([np.flatnonzero(column)[:20] for column in truth.T]),
        "one class": np.flatnonzero(truth[:, 1])[:60],
        "hardest": predicted.max(1).argsort()[:101],
    }[picked]
    estimator = Estimator(tally(predicted, truth, labelled, errors=HeldOut(*simulated(random, 400, shares, 1.5))))
    assert re.search(reason, estimator.warnings[0])
    assert (estimator.whole.method, estimator.whole.checked) == ("model", 0) and holds(estimator.whole, truth).all()


def test_random_samples_are_hardly_ever_doubted():
    random = np.random.default_rng(0)
    predicted, truth = simulated(random, 2000, [0.5, 0.3, 0.19, 0.01], 1.5)
    groups = np.array_split(np.arange(2000), 40)
    doubted = [Estimator(tally(predicted, truth, random.choice(2000, 100, False)), groups).warnings for _ in range(200)]
    assert sum(map(bool, doubted)) <= 2


def test_a_sample_of_only_the_first_half_of_a_file_is_doubted_and_by_group_the_rest_rests_on_the_model():
    random = np.random.default_rng(0)
    predicted, truth = simulated(random, 2000, [0.7, 0.3], 2)
    errors = HeldOut(*simulated(random, 300, [0.7, 0.3], 2))
    counted = tally(predicted, truth, random.choice(1000, 100, False), errors=errors)
    assert "bunched" in Estimator(counted).warnings[0]
    halves = np.array_split(np.arange(2000), 2)
    estimator = Estimator(counted, halves)
    assert [estimator.estimate(rows).method for rows in halves] == ["checked_and_model", "model"]
    assert estimator.whole.method == "model" and holds(estimator.whole, truth).all()


def test_groups_that_were_checked_at_different_rates_are_weighed_by_their_size():
    random = np.random.default_rng(0)
    first, second = (simulated(random, 1000, shares, 0.01, [0.5, 0.5]) for shares in ([0.9, 0.1], [0.2, 0.8]))
    predicted, truth = map(np.vstack, zip(first, second, strict=True))
    groups = [np.arange(1000), np.arange(1000, 2000)]
    held = []
    for _ in range(100):
        labelled = np.concatenate([random.choice(groups[0], 300, False), random.choice(groups[1], 40, False)])
        estimator = Estimator(tally(predicted, truth, labelled), groups)
        held.append(holds(estimator.whole, truth))
    assert "unevenly" in estimator.warnings[0] and np.mean(held) >= 0.9


def test_the_pages_random_rows_are_a_sample_and_its_chosen_rows_and_repeats_are_not():
    random = np.random.default_rng(0)
    predicted, truth = simulated(random, 3000, [0.8, 0.2], 1)
    chosen = np.flatnonzero(truth[:, 1])[:240]
    drawn = random.choice(np.setdiff1d(np.arange(3000), chosen), 101, False)
    keys = np.arange(3000)
    keys[drawn[0]] = keys[drawn[1]]
    labelled = np.union1d(chosen, drawn)
    origins = np.where(np.isin(labelled, drawn), "random", "chosen")
    estimate = Estimator(tally(predicted, truth, labelled, origins=origins, keys=keys)).whole
    assert estimate.checked == 100 and holds(estimate, truth).all() and estimate.high[1] < 0.3


def drawn_by_page(random, predicted, truth, keys, added=NONE):
    """As the page exports 150 random texts, with more rows labelled afterwards."""
    is_drawn = np.isin(keys, random.choice(len(truth), 150, False))
    labelled = np.union1d(np.flatnonzero(is_drawn), added)
    origins = np.where(is_drawn[labelled], "random", "")
    return Estimator(tally(predicted[keys], truth[keys], labelled, origins=origins, keys=keys))


@pytest.mark.parametrize("copies", [[400, 200, 120, 60, 37], [3] * 60, [8] * 200], ids=["lumps", "triples", "eights"])
def test_the_pages_intervals_hold_where_the_model_is_wrong_of_repeated_texts(copies):
    random = np.random.default_rng(0)
    predicted, truth = simulated(random, 2000, [0.6, 0.3, 0.1], 2)
    truth[: len(copies)] = [False, False, True]
    keys = np.repeat(np.arange(2000), copies + [1] * (2000 - len(copies)))
    held = [holds(drawn_by_page(random, predicted, truth, keys).whole, truth[keys]) for _ in range(200)]
    assert np.mean(held, 0).min() >= 0.92


def test_one_label_settles_a_much_repeated_text_and_only_random_additions_join_the_pages_sample():
    random = np.random.default_rng(0)
    predicted, truth = simulated(random, 2000, [0.7, 0.3], 2)
    keys = np.append(np.arange(2000), np.zeros(799, int))

    def with_added(rows):
        return drawn_by_page(np.random.default_rng(1), predicted, truth, keys, rows)

    before, after = with_added(NONE), with_added([2500])
    assert before.lumps == [(0, 800)] and width(before.whole).min() > 800 / 2799
    assert not after.lumps and width(after.whole).max() < 0.1 and holds(after.whole, truth[keys]).all()
    picked = with_added(np.flatnonzero(truth[:, 1])[:100])
    assert after.whole.checked == picked.whole.checked == 150 and "with no origin" in picked.warnings[0]
    assert with_added(random.choice(2799, 200, False)).whole.checked > 260


@pytest.mark.parametrize("counts", [[40, 40, 40, 20], [25, 25, 25, 9], [40, 40, 17, 6]])
def test_a_quota_is_no_random_sample_though_some_classes_ran_short(counts):
    random = np.random.default_rng(0)
    shares = [0.56, 0.25, 0.15, 0.04]
    predicted, truth = simulated(random, 3000, shares, 0.3)
    labelled = np.concatenate([np.flatnonzero(column)[:count] for column, count in zip(truth.T, counts, strict=True)])
    estimator = Estimator(tally(predicted, truth, labelled, errors=HeldOut(*simulated(random, 400, shares, 0.3))))
    assert "equal numbers" in estimator.warnings[0] and holds(estimator.whole, truth).all()


def test_checked_rows_with_no_class_that_were_left_blank_do_not_inflate_the_shares():
    random = np.random.default_rng(0)

    def rows(count):
        truth = random.random((count, 3)) < 0.4
        return expit(2 * truth - 1.4 + random.normal(size=truth.shape)), truth

    errors = HeldOut(*rows(400))
    predicted, truth = rows(3000)

    def estimator(checked):
        return Estimator(Tally("multi_label", list("abc"), predicted, predicted > 0.5, checked, truth[checked], errors))

    checked = np.arange(0, 3000, 20)
    assert estimator(checked).whole.checked == 150
    blanked = estimator(checked[truth[checked].any(1)])
    assert "write []" in blanked.warnings[0] and blanked.whole.share == pytest.approx(truth.mean(0), abs=0.05)


def test_among_many_groups_elsewhere_leaves_the_group_out():
    groups = np.split(np.arange(3000), [1000, *range(1200, 3000, 150)])
    grouping = Grouping([Group({"site": str(site)}, rows, None) for site, rows in enumerate(groups)])
    truth = np.eye(2, dtype=bool)[((np.arange(3000) < 1200) | (np.arange(3000) % 10 == 0)).astype(int)]
    counted = tally(truth.astype(float), truth, np.arange(3000))
    changes = changes_beyond_chance(counted, Estimator(counted, groups), grouping)
    assert len(changes) == 2 * len(groups) > 24
    for change in changes:
        elsewhere = np.delete(truth[:, change.label], change.comparison.groups[0].rows)
        assert change.other_share == pytest.approx(elsewhere.mean())


def test_checking_as_many_more_rows_as_advised_gives_the_wanted_width():
    random = np.random.default_rng(0)
    predicted, truth = simulated(random, 5000, [0.6, 0.4], 1.2)
    order = random.permutation(5000)
    planner = Estimator(tally(predicted, truth, order[:150])).planner()
    more = planner.rows_to_check(0.05)
    reached = Estimator(tally(predicted, truth, order[: 150 + more])).whole
    assert width(reached).max() == pytest.approx(0.05, abs=0.009)
    assert planner.rows_to_check(0.5) == 0 and planner.rows_to_check(1e-9) == 4850
    assert f"±2.5 points in the whole file, check about {more:,} more rows" in planner.advice(0.05)


@pytest.mark.parametrize("checked", [0, 400, 1800])
def test_only_a_real_change_is_marked(checked):
    random = np.random.default_rng(0)
    months = np.array_split(np.arange(1800), 6)
    grouping = Grouping([Group({"date": str(month)}, rows, month) for month, rows in enumerate(months)], "date")
    usual = [0.7, 0.29, 0.01]

    def changes(later):
        parts = simulated(random, 1500, usual, 2), simulated(random, 300, later, 2, usual)
        predicted, truth = map(np.vstack, zip(*parts, strict=True))
        errors = HeldOut(*simulated(random, 400, usual, 2))
        counted = tally(predicted, truth, random.choice(1800, checked, False), errors=errors)
        return changes_beyond_chance(counted, Estimator(counted, months), grouping)

    assert sum(bool(changes(usual)) for _ in range(40)) <= 3
    steps = [change for change in changes([0.3, 0.69, 0.01]) if change.comparison.kind == "step"]
    assert [(step.comparison.groups[0].period, step.label) for step in steps] == [(5, 0), (5, 1)]
