"""Learning from unlabelled text, by the head's own guesses or a teacher's."""

import shutil

import pytest
import torch
from support.runs import (
    TEST,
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
from branchfit.core.self_training import steps as self_training
from branchfit.core.self_training.check import no_worse
from branchfit.core.self_training.steps import SelfTrainingSteps
from branchfit.data.readers.rows import repeat_key
from branchfit.errors import BranchFitError
from branchfit.fitting.pseudo_labels import choose, draw_pool, shares_taken
from branchfit.tracking.wandb.privacy import MetricNames

ROWS = sample_rows()
OPPOSITE = {"pos": "neg", "neg": "pos"}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Overrides for 30 labels, and 200 texts without."""
    folder = tmp_path_factory.mktemp("few")
    labelled = write_csv(folder / "labels.csv", ROWS[:30])
    unlabelled = write_csv(folder / "texts.csv", [[text] for text, _ in ROWS[200:]], ["text"])
    return [f"data.train={labelled}", f"data.test={TEST}", f"data.unlabelled={unlabelled}", "baselines=[]"]


def teacher_of(out, rows):
    return train(out, f"data.train={write_csv(out.with_suffix('.csv'), rows)}", "trainer.max_steps=80", "baselines=[]")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_of(tmp_path_factory.mktemp("teacher") / "run", ROWS[30:])


def saved_head(run):
    return (run / "model/heads/label.safetensors").read_bytes()


def test_the_surest_texts_are_taken_in_the_labels_proportions_however_the_head_leans():
    leaning = torch.stack([torch.linspace(5, 9, 100), torch.zeros(100)], 1)
    rows, classes = choose(leaning, 0.4, torch.tensor([0, 1, 1, 1]))
    assert sorted(rows[classes == 0].tolist()) == list(range(90, 100))
    assert sorted(rows[classes == 1].tolist()) == list(range(30))


def test_a_rare_class_gets_its_texts_though_it_is_the_likeliest_for_none():
    unsure = torch.stack([torch.zeros(100), torch.linspace(-0.2, 0.2, 100)], 1)
    rows, classes = choose(unsure, 0.8, torch.tensor([0] * 19 + [1]))
    assert rows[classes == 1].tolist() == [96, 97, 98, 99] and len(rows) == 80


def test_a_class_that_a_fold_left_out_gets_no_text():
    logits = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    assert choose(logits, 0.5, torch.tensor([0, 2]))[1].bincount().tolist() == [15, 0, 15]


def test_rounds_take_more_and_more():
    assert shares_taken(3, taught=False) == pytest.approx([0.6, 0.8, 1])
    assert shares_taken(1, taught=False) == [1]


def test_a_rise_in_loss_is_measured_against_its_own_noise():
    reference = torch.rand(100, generator=torch.Generator().manual_seed(0)) * 9
    # A mean of 0.15, with a standard error of 0.1.
    noisy = reference + torch.tensor([1.15, -0.85] * 50)
    assert [no_worse(noisy, reference, tolerance) for tolerance in (0, 1.4, 1.6)] == [False, False, True]
    assert no_worse(reference, noisy, 0) and not no_worse(reference + 0.01, reference, 2)
    assert no_worse(noisy[:0], reference[:0], 2) and not no_worse(noisy[:1], reference[:1], 2)


def test_the_pool_is_an_even_sample_of_new_texts():
    texts = [(str(number),) for number in range(2000)]
    pool = draw_pool(texts + texts, {repeat_key(text) for text in texts[:1000]}, 200)
    assert len(set(pool)) == 200 and min(int(text) for (text,) in pool) >= 1000
    assert 80 < sum(int(text) < 1500 for (text,) in pool) < 120
    one_more_labelled = draw_pool(texts, {repeat_key(text) for text in [*texts[:1000], pool[0]]}, 200)
    assert one_more_labelled[:199] == pool[1:]


def test_the_estimator_learns_from_unlabelled_text_too(few, tiny_lm, caplog):
    settings = {"data.unlabelled": few[2].partition("=")[2], "trainer.max_steps": 2}
    texts, labels = zip(*ROWS[:30], strict=True)
    branchfit.BranchFitClassifier(tiny_lm, "branching", holdout=0, settings=settings).fit(list(texts), list(labels))
    assert "nothing checked that the unlabelled text helped" in caplog.text


def test_no_test_or_labelled_text_is_learned_from(tmp_path, few):
    texts = [[text.upper()] for text, _ in [*sample_rows(TEST), *ROWS[:50]]]
    mixed = f"data.unlabelled={write_csv(tmp_path / 'mixed.csv', texts, ['text'])}"
    run = train(tmp_path / "run", *few, mixed, "data.test_sample=10", "trainer.max_steps=2")
    assert metrics(run)["unlabelled/rows"] == 20


def test_a_fold_never_hears_of_the_rows_that_it_is_scored_on(tmp_path, few, monkeypatch):
    seen, enter = [], SelfTrainingSteps.enter

    def entering(module, phase):
        enter(module, phase)
        seen.append(module._guesses)

    monkeypatch.setattr(SelfTrainingSteps, "enter", entering)
    train(tmp_path / "run", *few, "trainer.max_steps=4")
    assert len(seen) == 4
    assert all(len({tuple(own.flatten().tolist()) for own in guesses}) == 6 for guesses in seen[1:])


def test_a_student_comes_to_answer_as_its_teacher_does(tmp_path, few, teacher):
    def agreement(run, rows, answers):
        found = branchfit.load(run, precision="fp32").predict([text for text, _ in rows])
        return sum(ours == theirs for ours, theirs in zip(found, answers, strict=True)) / len(rows)

    arguments = [*few, "data.holdout=0", "trainer.max_steps=60"]
    student = train(tmp_path / "student", *arguments, f"self_training.teacher={teacher}", "save.report=true")
    plain = train(tmp_path / "plain", *arguments, "self_training.rounds=0")
    taught = branchfit.load(teacher).predict([text for text, _ in ROWS[200:]])
    assert agreement(student, ROWS[200:], taught) > agreement(plain, ROWS[200:], taught) + 0.1
    scores, test = metrics(student), sample_rows(TEST)
    assert scores["test/accuracy"] == pytest.approx(agreement(student, test, [label for _, label in test]))
    assert scores["labels_alone/test/accuracy"] == metrics(plain)["test/accuracy"]
    assert "labels alone" in (student / "report.html").read_text(encoding="utf-8")
    assert MetricNames(private=True).shared(scores) == scores


@pytest.mark.slow
def test_a_teacher_that_misleads_is_found_out(tmp_path, few):
    liar = teacher_of(tmp_path / "liar", [(text, OPPOSITE[label]) for text, label in ROWS[30:]])
    arguments = [*few, "trainer.max_steps=40"]
    run = train(tmp_path / "run", *arguments, f"self_training.teacher={liar}")
    plain = train(tmp_path / "plain", *arguments, "self_training.rounds=0")
    assert metrics(run)["unlabelled/kept"] == 0 and "did not help" in warnings_of(run)
    assert saved_head(run) == saved_head(plain)
    assert metrics(run)["labels_alone/test/loss"] == metrics(run)["test/loss"] == metrics(plain)["test/loss"]
    lenient = train(tmp_path / "lenient", *arguments, f"self_training.teacher={liar}", "self_training.tolerance=99")
    assert metrics(lenient)["unlabelled/kept"] == 1 and "may not have helped" in warnings_of(lenient)
    assert saved_head(lenient) != saved_head(plain)
    assert "flatters" in warnings_of(lenient) and "flatters" not in warnings_of(run)


@pytest.mark.slow
@pytest.mark.parametrize("step", [4, 6, 8])
def test_a_run_resumes_within_a_round_or_between_two(tmp_path, few, monkeypatch, step):
    arguments = [*few, "trainer.max_steps=4", "trainer.checkpoint_seconds=0.001", "self_training.rounds=2"]
    whole, loss = train(tmp_path / "whole", *arguments), SelfTrainingSteps.loss
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SelfTrainingSteps, "loss", lambda own, batch: 1 / 0 if batch.step == step else loss(own, batch))
        train(tmp_path / "broken", *arguments)
    resumed = train(tmp_path / "broken", *arguments)
    assert_equal_weights(final_weights(resumed), final_weights(whole))
    (resumed / "metrics.json").unlink()
    shutil.rmtree(resumed / "model")
    monkeypatch.setattr(self_training, "shared_logits", None)
    assert metrics(train(resumed, *arguments)) == metrics(whole)


@pytest.mark.slow
def test_two_ranks_hold_the_same_heads_after_every_round(tmp_path, few, teacher):
    arguments = [*few, f"self_training.teacher={teacher}", "self_training.rounds=2", "trainer.max_steps=3"]
    first, second = weights_by_rank(tmp_path / "run", *arguments)
    assert len(first) == 3
    for ours, theirs in zip(first, second, strict=True):
        assert_equal_weights(ours, theirs)


def test_a_teacher_counts_by_its_content(tmp_path, few, teacher, tiny_classifier):
    arguments = [*few, "trainer.max_steps=2"]
    run = train(tmp_path / "run", *arguments, f"self_training.teacher={teacher}")
    assert train(run, *arguments, f"self_training.teacher={shutil.copytree(teacher, tmp_path / 'a, b (1)')}") == run
    with pytest.raises(BranchFitError, match=r"self_training\.teacher"):
        train(run, *arguments, f"self_training.teacher={tiny_classifier}")


def test_a_run_that_cannot_use_the_text_or_check_it_says_so(tmp_path, few):
    arguments = [*few, "trainer.max_steps=2"]
    assert "not learned from" in warnings_of(train(tmp_path / "gradual", *arguments, "schedule=gradual"))
    assert "nothing checked" in warnings_of(train(tmp_path / "unchecked", *arguments, "data.holdout=0"))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("schedule=gradual", "on cached states"),
        ("task=multi_label", "needs task=single_label"),
        ("data.group=text", "one head"),
        ("data.unlabelled=null", "give data.unlabelled"),
        (f"data.unlabelled={TEST}", "labelled already"),
        ("self_training.teacher={lm}", "has no head"),
        ("self_training.teacher={teacher} self_training.rounds=0", "leave one of them out"),
        ("self_training.teacher={teacher} data.train={renamed} data.test=null", "the teacher lacks the class 'NEG'"),
    ],
    ids=lambda value: value.replace(str(TEST), "test"),
)
def test_nonsense_is_refused_before_the_run_starts(tmp_path, few, teacher, tiny_lm, arguments, reason):
    renamed = write_csv(tmp_path / "renamed.csv", [(text, label.upper()) for text, label in ROWS[:30]])
    words = [word.format(lm=tiny_lm, teacher=teacher, renamed=renamed) for word in arguments.split()]
    with pytest.raises(BranchFitError, match=reason):
        train(tmp_path / "run", *few, "self_training.rounds=1", *words)
    assert not (tmp_path / "run").exists()
