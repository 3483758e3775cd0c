"""The hybrid head leans on the part that held-out rows bear out."""

import numpy as np
import pytest
import torch
from support.heads_on_states import fit_on_states

from branchfit.features.pooling import read_logits, read_outputs
from branchfit.features.states import MemoryStates
from branchfit.fitting.examples import Examples
from branchfit.fitting.parts.linear import Likelihood
from branchfit.fitting.parts.names import ranking_skill, skill_score
from branchfit.fitting.parts.neighbours import add_neighbours, neighbours_share
from branchfit.fitting.parts.ngrams import TfIdf, Vocabulary, fit_ngrams_from_names
from branchfit.fitting.parts.weighing import stacked_weights
from branchfit.fitting.parts.zero_shot import fit_zero_shot
from branchfit.fitting.start import Recipe, new_readout
from branchfit.nn.encoders.base import LayerKey
from branchfit.nn.heads.hybrid import HybridSpec
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.regression import Regression
from branchfit.tasks.single_label import SingleLabel

TASK, ROWS, WIDTH = SingleLabel(labels=("a", "b", "c"), threshold=None), 300, 24
CLASSES = torch.arange(ROWS) % 3
NAMES = range(ROWS, ROWS + 3)
RECIPE = Recipe(head=HybridSpec(att=(4,), agg=(6, 4)))


def source(in_states=0.0, in_words=False, names=(0, 1, 2)):
    """The class shows in the states by `in_states`, or in the order of two tokens. Three names follow the rows."""
    generator, directions = torch.Generator().manual_seed(0), torch.eye(3, WIDTH)
    layers, tokens = [], []
    for label in CLASSES:
        layers.append(torch.randn(8, WIDTH, generator=generator) + in_states * directions[label])
        ids = torch.randint(10, 500, (8,), generator=generator)
        ids[2:5] = torch.tensor([[1, 2, 3], [3, 2, 1], [2, 4, 2]][label if in_words else 0])
        tokens.append(ids.numpy().astype(np.int32))
    layers += [directions[[label]] for label in names]
    by_document = {document: {LayerKey(0): states} for document, states in enumerate(layers)}
    return MemoryStates([*tokens, *[np.zeros(1, np.int32)] * 3], by_document, [WIDTH])


def fitted(states, rows=60, task=TASK, targets=CLASSES, recipe=RECIPE, names=(), max_steps=20):
    train, held_out = (Examples(own, targets[list(own)]) for own in (range(rows), range(100, 160)))
    head = fit_on_states(states, train, task, recipe, held_out, names, max_steps)
    return head, head.task.metrics(read_logits(states, range(200, ROWS), [head.readout])[0], targets[200:])


@pytest.mark.parametrize("evidence", [{"in_states": 2}, {"in_words": True}], ids=str)
def test_it_learns_from_the_states_or_from_the_words_alone(evidence):
    assert fitted(source(**evidence))[1]["accuracy"] > 0.97


def test_it_is_not_sure_of_noise():
    states = source()
    head, _ = fitted(states)
    assert TASK.probabilities(read_logits(states, range(200, ROWS), [head.readout])[0]).amax(1).mean() < 0.5


def test_names_help_where_they_fit_and_are_ignored_where_they_mislead():
    without, fitting, swapped = (
        fitted(source(0.7, names=names), rows=6, names=NAMES if used else ())[1]["accuracy"]
        for names, used in [((0, 1, 2), False), ((0, 1, 2), True), ((1, 2, 0), True)]
    )
    assert fitting > without + 0.1 and swapped > without - 0.02


def test_among_many_classes_those_with_few_rows_are_not_overlooked(monkeypatch):
    task = SingleLabel(labels=tuple(f"{number:02}" for number in range(20)), threshold=None)
    # The first 100 rows have eight of each of ten classes and two of the others. Later rows have all alike.
    targets = torch.cat([torch.arange(60) % 10, torch.arange(240) % 20])
    noise = torch.randn(ROWS, 8, WIDTH, generator=torch.Generator().manual_seed(0))
    layers = {row: {LayerKey(0): states} for row, states in enumerate(noise + 1.2 * torch.eye(WIDTH)[targets, None])}
    states = MemoryStates([np.zeros(8, np.int32)] * ROWS, layers, [WIDTH])
    with_evenness = fitted(states, 100, task, targets, max_steps=5)[1]["accuracy"]
    monkeypatch.setattr("branchfit.fitting.parts.hybrid.MANY_CLASSES", 21)
    assert with_evenness > fitted(states, 100, task, targets, max_steps=5)[1]["accuracy"] + 0.02


def test_a_parts_weight_stops_at_its_ceiling():
    held_out = TASK.memberships(CLASSES)[..., None]
    likelihood = Likelihood.of(TASK, CLASSES)
    assert stacked_weights(held_out, likelihood, {"names": 0.5}, {})["names"] > 2
    assert stacked_weights(held_out, likelihood, {"names": 0.5}, {"names": 0.25}) == {"names": 0.25}


def test_good_names_of_rare_labels_are_trusted_beside_a_common_label_with_a_vague_one():
    targets = torch.nn.functional.one_hot(torch.arange(200).clamp(max=20) // 5).bool()
    logits = 4 * targets + torch.randn(targets.shape, generator=torch.Generator().manual_seed(0))
    logits[:, -1] = 0
    assert skill_score(logits, MultiLabel(labels=tuple("abcde")), targets) < 0.25
    assert ranking_skill(logits, targets) == pytest.approx(0.8, abs=0.02)
    assert ranking_skill(logits.roll(1, 1), targets) < 0.25
    assert ranking_skill(logits, torch.ones_like(targets)) == 0


def test_a_word_of_a_labels_name_counts_for_it_though_no_row_has_the_word():
    tokens = [np.array([10 + row % 2, 100 + row]) for row in range(40)]
    targets = torch.nn.functional.one_hot(torch.arange(40) % 2).bool()
    likelihood = Likelihood.of(MultiLabel(labels=("a", "b")), targets)
    ngrams = fit_ngrams_from_names(tokens, [np.array([1]), np.array([2])], likelihood, size=20)
    logits = ngrams.logits([np.array([token]) for token in (1, 2, 10, 11)])
    assert (logits > 1).tolist() == [[True, False], [False, True]] * 2
    assert len(ngrams.vocabulary.keys) == 20


@pytest.mark.parametrize("most", [0, 5])
def test_it_keeps_only_the_ngrams_that_tell_most(most):
    recipe = Recipe(head=RECIPE.head.model_copy(update={"ngrams": most}))
    head, scores = fitted(source(in_words=True), recipe=recipe, max_steps=2)
    assert len(head.readout.terms.keys) == most
    assert (scores["accuracy"] > 0.95) == bool(most)


def test_it_fits_label_sets_and_large_values():
    states, flags = source(2), torch.nn.functional.one_hot(CLASSES).bool()[:, :2]
    assert fitted(states, task=MultiLabel(labels=("a", "b")), targets=flags)[1]["micro_f1"] > 0.95
    assert fitted(states, task=Regression(spread=8e5), targets=5e6 + 1e6 * CLASSES)[1]["r2"] > 0.8


def test_names_alone_classify_and_unlabelled_texts_refine_them():
    states = source(1.2)
    # Each name is off the mark, as a real one is.
    for row in NAMES:
        states._layers[row][LayerKey(0)] += torch.randn(1, WIDTH, generator=torch.Generator().manual_seed(row)) / 3

    def accuracy(pool):
        readout = new_readout(RECIPE, [WIDTH], TASK, torch.arange(3)).eval()
        fit_zero_shot(readout, states, TASK, NAMES, pool)
        return TASK.metrics(read_logits(states, range(200, ROWS), [readout])[0], CLASSES[200:])["accuracy"]

    assert accuracy(range(200)) > accuracy(()) + 0.05 > 0.6


def test_neighbours_mend_errors_that_they_do_not_share():
    states, pool = source(2), range(ROWS)
    readout = fitted(states)[0].readout
    # An error that follows a direction in which the classes do not differ.
    readout.terms.mean_weight[-1] += torch.tensor([25.0, -25.0, 0.0])
    [before] = read_outputs(states, pool, [readout])
    add_neighbours(readout, before.logits, before.means, before.means, 0.9)
    [after] = read_logits(states, pool, [readout])
    assert TASK.metrics(after, CLASSES)["accuracy"] > TASK.metrics(before.logits, CLASSES)["accuracy"] + 0.05
    assert after.var(1).mean().item() == pytest.approx(before.logits.var(1).mean().item(), rel=1e-3)


@pytest.mark.parametrize(
    ("classes", "labelled", "unlabelled", "share"),
    [
        (2, 0, 100, 2 / 3),
        (2, 16, 2000, 2 / 3),
        (2, 40, 2000, 1 / 3),
        (2, 64, 2000, 0),
        (2, 16, 99, 0),
        (20, 0, 2000, 0),
    ],
)
def test_neighbours_count_with_few_labels_few_classes_and_many_texts(classes, labelled, unlabelled, share):
    assert neighbours_share(classes, labelled, unlabelled) == pytest.approx(share)


def test_a_few_rows_that_are_all_right_do_not_make_it_certain():
    states = source(4)
    train, held_out = (Examples(own, CLASSES[list(own)]) for own in (range(12), range(12, 24)))
    head = fit_on_states(states, train, TASK, RECIPE, held_out)
    logits = read_logits(states, range(200, ROWS), [head.readout])[0]
    assert torch.equal(logits.argmax(1), CLASSES[200:]) and TASK.probabilities(logits).amax(1).mean() < 0.97


def test_the_sparse_products_and_their_gradient_are_the_dense_ones():
    tokens = [np.array(ids, np.int32) for ids in ([5, 7, 5, 7, 9], [2], [3, 5, 3])]
    keys = Vocabulary.of(tokens[::2]).keys
    matrix = TfIdf(tokens, Vocabulary(keys, torch.linspace(1, 2, len(keys))))
    weight = torch.randn(len(keys), 2, requires_grad=True)
    dense, by_row = matrix.times(torch.eye(len(keys))), torch.randn(3, 2)
    assert dense.norm(dim=1).tolist() == pytest.approx([1, 0, 1])
    torch.testing.assert_close(torch.autograd.grad(matrix.times(weight), weight, by_row)[0], dense.T @ by_row)
    torch.testing.assert_close(matrix.column_norms(by_row), (dense.T @ by_row).norm(dim=1))


def test_no_ngram_reaches_from_one_text_into_the_next():
    tokens = [np.array(ids, np.int32) for ids in ([5, 7], [9], [7, 9], [5, 7])]
    # Three tokens and two pairs. Only the pair 7 9 is in a single text.
    assert len(Vocabulary.of(tokens).keys) == 5
    assert len(Vocabulary.of(tokens, min_texts=2).keys) == 4
