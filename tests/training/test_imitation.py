"""A language model that imitates a stronger encoder."""

import shutil

import numpy as np
import pytest
import torch
from support.encoder_zoo import DEPTH, pretrained
from support.runs import (
    SHORT_LM,
    assert_equal_weights,
    final_weights,
    metrics,
    sample_rows,
    train,
    warnings_of,
    weights_by_rank,
    write_csv,
)

import branchfit
from branchfit.errors import BranchFitError
from branchfit.text.tokenizer import Span
from branchfit.training.language import imitation
from branchfit.training.language.imitation import ImitationSteps
from branchfit.training.language.teacher_targets import main_directions, matching_tokens


@pytest.fixture
def student(tiny_lm, tmp_path_factory):
    teacher = pretrained(tmp_path_factory, "masked")
    return ["stage=finetune", *SHORT_LM, f"pretrained={tiny_lm}", f"imitation.teacher={teacher}", "imitation.rows=40"]


def test_a_token_is_matched_with_the_teachers_at_its_end_in_its_own_field():
    ours = [Span(0, None, None), Span(0, 0, 2), Span(0, 2, 5), Span(0, 5, 9), Span(1, None, None), Span(1, 0, 2)]
    theirs = [Span(0, None, None), Span(0, 0, 5), Span(0, 6, 7), Span(0, 7, 9), Span(1, None, None), Span(1, 0, 1)]
    # The teacher dropped the last character, and closes with a marker.
    assert matching_tokens(ours, [*theirs, Span(1, None, None)]).tolist() == [0, 1, 1, 3, 4, 5]


def test_the_directions_are_those_in_which_texts_differ_most():
    means = torch.randn(4000, 40, generator=torch.Generator().manual_seed(0)) * torch.arange(40.0) ** 2 + 7
    centre, directions = main_directions(means)
    variances = ((means - centre) @ directions).var(0)
    assert directions[:, -1].argmax() == 39 and directions[:8].abs().max() < 0.05 * directions.max()
    assert variances.mean() == pytest.approx(1, rel=0.01) and variances[-1] > 100 * variances[0]


@pytest.mark.parametrize(("odd", "reason"), [(1.0, "reads all these texts alike"), (float("inf"), "overflow")])
def test_useless_states_are_blamed_on_the_teacher(odd, reason):
    with pytest.raises(BranchFitError, match=reason):
        main_directions(torch.tensor([[1.0, 2.0], [odd, 2.0], [1.0, 2.0]]))


@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
def test_each_state_is_taught_its_own_tokens_lesson(tmp_path, tmp_path_factory, student, monkeypatch, direction):
    """With each token's id as its lesson, states that hold their inputs' ids miss nothing."""
    monkeypatch.setattr(
        imitation, "build_teacher_targets", lambda _, corpus, *rest: corpus.tokens[:, None].astype(np.float16)
    )
    penalty, missed = ImitationSteps.penalty, []

    def probe(own, result, step, streams):
        inputs = own.streams.batch(step, streams)[0].flatten(0, 1)[..., None]
        with monkeypatch.context() as patch:
            patch.setitem(own._modules, "reader", torch.nn.Identity())
            for states in (inputs, inputs.roll(1, 1)):
                patch.setattr(own, "_summed", torch.zeros_like(own._summed))
                exact = result._replace(top=states / imitation._GAIN, penalty=0)
                missed.append(penalty(own, exact, step, streams).item())
        return penalty(own, result, step, streams)

    monkeypatch.setattr(ImitationSteps, "penalty", probe)
    start = pretrained(tmp_path_factory, direction)
    train(tmp_path / "run", *student, f"pretrained={start}", "schedule.window=48", "trainer.max_steps=2")
    assert missed[::2] == [0, 0] and min(missed[1::2]) > 1


@pytest.mark.parametrize("parts", [1, 2])
def test_errors_are_summed_across_windows_and_never_across_texts(tmp_path, student, monkeypatch, parts):
    penalty, sums, found, expected = ImitationSteps.penalty, {}, [], []

    def token_by_token(own, result, step, streams):
        places = own.streams.places(step, streams)[0, :, :-1]
        errors = own.reader(imitation._GAIN * result.top).detach().numpy() - own._targets[places]
        starts, lengths, missed = own.streams._corpus.starts, own.streams._corpus.lengths, []
        for stream, row_places, row_errors in zip(streams, places, errors, strict=True):
            if step % own.steps_per_epoch == 0:
                sums[stream] = 0
            for place, error in zip(row_places, row_errors, strict=True):
                (text,) = np.flatnonzero((starts <= place) & (place < starts + lengths))
                read = place - starts[text] + 1
                sums[stream] = error + (sums[stream] if read > 1 else 0)
                missed.append(np.mean((sums[stream] / read) ** 2) * 2 * read / lengths[text])
        expected.append(3 * np.mean(missed))
        found.append(((total := penalty(own, result, step, streams)) - result.penalty).item())
        return total

    monkeypatch.setattr(ImitationSteps, "penalty", token_by_token)
    shape = ["schedule.batch_size=4", "schedule.window=24", f"trainer.accumulate_grad_batches={parts}"]
    two_epochs = ["imitation.rows=12", "trainer.max_steps=null", "schedule.epochs=2", "schedule.phases=[{groups: all}]"]
    train(tmp_path / "run", *student, *shape, *two_epochs, "imitation.weight=3", "trainer.precision=fp32")
    assert len(found) >= 6 * parts and found == pytest.approx(expected, rel=1e-3)


def test_the_student_comes_closer_to_its_teacher_and_then_classifies(tmp_path, student, monkeypatch):
    penalty, missed = ImitationSteps.penalty, []

    def watched(own, result, step, streams):
        missed.append(((total := penalty(own, result, step, streams)) - result.penalty).item())
        return total

    monkeypatch.setattr(ImitationSteps, "penalty", watched)
    quickly = ["trainer.max_steps=50", "schedule.lr=0.01", "schedule.drop_mult=0", "schedule.phases=[{groups: all}]"]
    run = train(
        tmp_path / "lm", *student, *quickly, "pretrained=bundled", "imitation.teacher=bundled", "imitation.layer=1"
    )
    assert np.mean(missed[-10:]) < 0.7 * np.mean(missed[:10])
    assert metrics(run)["train/documents"] == 36 and "only 40 of the texts" in warnings_of(run)
    assert len(branchfit.load(train(tmp_path / "classifier", f"pretrained={run}")).predict(["Fine."])) == 1


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, student, monkeypatch):
    arguments = [*student, "trainer.checkpoint_seconds=0.001"]
    whole, loss = train(tmp_path / "whole", *arguments), ImitationSteps.loss
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ImitationSteps, "loss", lambda own, batch: 1 / 0 if batch.step == 5 else loss(own, batch))
        train(tmp_path / "broken", *arguments)
    assert_equal_weights(final_weights(train(tmp_path / "broken", *arguments)), final_weights(whole))


@pytest.mark.slow
def test_two_ranks_hold_the_same_weights(tmp_path, student):
    first, second = weights_by_rank(tmp_path / "run", *student, "imitation.rows=30", "trainer.max_steps=3")
    assert first[-1]["reader.weight"].any()
    assert_equal_weights(first[-1], second[-1])


def test_a_teacher_counts_by_its_content(tmp_path, student, tiny_lm):
    run = train(tmp_path / "run", *student, f"imitation.teacher={tiny_lm}")
    moved = shutil.copytree(tiny_lm, tmp_path / "a, b")
    assert train(run, *student, f"imitation.teacher={moved}") == run
    with pytest.raises(BranchFitError, match=r"imitation\.teacher"):
        train(run, *student)


def test_an_excluded_text_reaches_neither_teacher_nor_student(tmp_path, student, monkeypatch):
    rows, read, teacher_states = sample_rows()[:30], [], imitation.teacher_states
    monkeypatch.setattr(imitation, "teacher_states", lambda *given: read.extend(given[2]) or teacher_states(*given))
    texts, secret = write_csv(tmp_path / "texts.csv", rows), write_csv(tmp_path / "test.csv", rows[:10])
    run = train(tmp_path / "run", *student, f"data.train={texts}", f"data.exclude={secret}")
    assert sorted(read) == sorted((text,) for text, _ in rows[10:]) and metrics(run)["train/documents"] == 18
    assert "imitation.rows" not in warnings_of(run)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("pretrained={masked}", "is for an AWD-LSTM"),
        (f"imitation.layer={DEPTH + 1}", f"has layers 1 to {DEPTH}"),
        ("imitation.rows=3", "there are only 3"),
        ("imitation.teacher=nowhere", "nowhere"),
    ],
)
def test_nonsense_is_refused_before_the_run_starts(tmp_path, tmp_path_factory, student, override, reason):
    with pytest.raises(BranchFitError, match=reason):
        train(tmp_path / "run", *student, override.format(masked=pretrained(tmp_path_factory, "masked")))
    assert not (tmp_path / "run").exists()


def test_a_classifier_is_pointed_to_its_own_kind_of_teacher(tmp_path):
    with pytest.raises(BranchFitError, match=r"a classifier takes self_training\.teacher"):
        train(tmp_path / "run", "imitation.teacher=bundled")
