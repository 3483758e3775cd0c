"""Several ranks compute what one does, and stop and resume together."""

import os
import pickle
import signal
from unittest.mock import patch

import pytest
import torch
from support.encoder_zoo import pretrained
from support.ranks import (
    COMPARABLE,
    FEW_ROWS,
    FINETUNE,
    GRADUAL,
    PRETRAIN,
    posix_only,
    record_steps,
    starting_from,
    train_as_rank,
    with_lively_states,
)
from support.runs import (
    TEST,
    TRAIN,
    assert_equal_weights,
    exit_codes,
    final_weights,
    metrics,
    overrides,
    sample_rows,
    start_ranks,
    train,
    weights_by_rank,
    write_csv,
)

import branchfit
from branchfit.core.steps import Steps
from branchfit.data.readers.rows import chunks
from branchfit.features.state_cache import StateCache
from branchfit.settings.compose import compose_settings
from branchfit.text.sentencepiece import SentencePieceTokenizer
from branchfit.training import launch
from branchfit.training.engine.checkpoints import load_checkpoint


def saved_step(run):
    return load_checkpoint(run / "checkpoints").step


def test_with_dropout_two_ranks_hold_equal_weights_after_every_phase(tmp_path, tiny_lm):
    first, second = weights_by_rank(tmp_path / "run", *starting_from(tiny_lm, GRADUAL))
    assert len(first) == 4
    for mine, theirs in zip(first, second, strict=True):
        assert_equal_weights(mine, theirs)


@pytest.mark.parametrize(
    ("arguments", "only_on_two"),
    [
        ([*PRETRAIN, "schedule.gist_weight=1"], []),
        ([*PRETRAIN, "direction=both"], ["trainer.accumulate_grad_batches=2"]),
        (FINETUNE, []),
        (FEW_ROWS, []),
        ([*GRADUAL, "head=concat"], ["trainer.accumulate_grad_batches=2"]),
        (["data.group=desk", "data.folds=null", "schedule=full", "head=self_attention"], []),
    ],
    ids=["pretrain_gist", "pretrain_accumulated", "finetune", "head_only", "gradual_accumulated", "heads_in_turn"],
)
def test_a_step_on_two_ranks_equals_the_step_on_one(tmp_path, tiny_lm, arguments, only_on_two):
    if "data.group=desk" in arguments:
        rows = [(*row, "ab"[number % 3 == 0]) for number, row in enumerate(sample_rows()[::5])]
        arguments = [*arguments, f"data.train={write_csv(tmp_path / 'rows.csv', rows, ('text', 'label', 'desk'))}"]
    model = with_lively_states(tiny_lm, tmp_path / "lm")
    # 23 does not divide between the ranks.
    arguments = [*starting_from(model, arguments), *COMPARABLE, "schedule.batch_size=23", "trainer.max_steps=4"]
    processes = start_ranks(2, record_steps, tmp_path / "two", [*arguments, *only_on_two])
    record_steps(tmp_path / "one", arguments)
    assert exit_codes(processes) == [0, 0]
    alone, first, second = (torch.load(tmp_path / f"{name}.pt") for name in ("one-0", "two-0", "two-1"))
    assert len(alone) == 4
    for expected, mine, theirs in zip(alone, first, second, strict=True):
        assert max(tensor.abs().max() for name, tensor in expected.items() if "buffer/" not in name) > 1e-3
        torch.testing.assert_close(mine, expected, atol=1e-5, rtol=0)
        assert_equal_weights(mine, theirs)
    # conftest.py cuts the intervals' resamples in this process alone.
    scores = {key: value for key, value in metrics(tmp_path / "one").items() if not key.endswith(("_low", "_high"))}
    assert {key: metrics(tmp_path / "two")[key] for key in scores} == pytest.approx(scores, rel=1e-4)


def record_each(folder, stages):
    for name, arguments in stages.items():
        record_steps(folder / name, arguments)


@pytest.mark.slow
def test_a_step_on_eight_ranks_equals_the_step_on_one_in_each_stage(tmp_path, tmp_path_factory, tiny_lm):
    model, common = with_lively_states(tiny_lm, tmp_path / "lm"), ["schedule.batch_size=23", "trainer.max_steps=4"]
    transformer = [f"pretrained={pretrained(tmp_path_factory, 'masked')}", "data.folds=null", *FEW_ROWS]
    adapter = [*transformer, "schedule=adapter", "schedule.adapter.steps=2", "schedule.adapter.lr=1e-10"]
    stages = {"pretrain": PRETRAIN, "finetune": starting_from(model, FINETUNE), "adapter": adapter}
    stages["classifier"] = starting_from(model, GRADUAL)
    stages = {name: [*own, *COMPARABLE, *common, "baselines=[]"] for name, own in stages.items()}
    for name in ("one", "eight"):
        (tmp_path / name).mkdir()
    record_each(tmp_path / "one", stages)
    assert exit_codes(start_ranks(8, record_each, tmp_path / "eight", stages)) == [0] * 8
    for name in stages:
        alone, first, last = (
            torch.load(tmp_path / own.format(name)) for own in ("one/{}-0.pt", "eight/{}-0.pt", "eight/{}-7.pt")
        )
        # Two adapters come before the head: the one that is saved, and the one that is validated.
        assert len(alone) == (8 if name == "adapter" else 4)
        for expected, mine, theirs in zip(alone, first, last, strict=True):
            assert max(tensor.abs().max() for key, tensor in expected.items() if "buffer/" not in key) > 1e-3
            torch.testing.assert_close(mine, expected, atol=1e-5, rtol=1e-4)
            assert_equal_weights(mine, theirs)


def signal_rank_1(out, arguments, number, step):
    start = Steps.start_batch

    def hook(module, batch, optimizer):
        if module.ranks.rank == 1 and batch.step == step:
            signal.raise_signal(number)
        start(module, batch, optimizer)

    Steps.start_batch = hook
    train_as_rank(out, arguments)


@pytest.mark.slow
@posix_only
def test_a_signal_to_one_rank_saves_all_and_the_run_resumes_on_other_numbers_of_ranks(tmp_path):
    run, arguments = tmp_path / "broken", [*PRETRAIN, "schedule.drop_mult=0"]
    assert exit_codes(start_ranks(2, signal_rank_1, run, arguments, signal.SIGTERM, 2)) == [143] * 2
    assert (saved_step(run), (run / "model").exists()) == (3, False)
    assert exit_codes(start_ranks(3, signal_rank_1, run, arguments, signal.SIGUSR1, 5)) == [138] * 3
    assert saved_step(run) == 6
    unbroken = final_weights(train(tmp_path / "unbroken", *arguments))
    torch.testing.assert_close(final_weights(train(run, *arguments)), unbroken, atol=1e-4, rtol=0)


@pytest.mark.slow
@posix_only
def test_a_killed_rank_ends_the_other_and_the_run_resumes_from_its_checkpoint(tmp_path, tiny_lm):
    run, arguments = tmp_path / "broken", starting_from(tiny_lm, GRADUAL)
    assert exit_codes(start_ranks(2, signal_rank_1, run, arguments, signal.SIGKILL, 5)) == [1, -signal.SIGKILL]
    assert "rank 0 lost another rank" in (tmp_path / "error-0").read_text()
    assert saved_step(run) == 4
    assert exit_codes(start_ranks(2, train_in_turn, [run, tmp_path / "unbroken"], arguments)) == [0, 0]
    assert_equal_weights(final_weights(run), final_weights(tmp_path / "unbroken"))


def train_in_turn(outs, arguments):
    for out in outs:
        train_as_rank(out, arguments)


def test_two_ranks_train_in_mixed_precision(tmp_path):
    arguments = [*PRETRAIN, "trainer.accumulate_grad_batches=2", "schedule.drop_mult=0", "trainer.max_steps=2"]
    processes = start_ranks(2, record_steps, tmp_path / "mixed", [*arguments, "trainer.precision=bf16-mixed"])
    record_steps(tmp_path / "exact", arguments)
    assert exit_codes(processes) == [0, 0]
    mixed, exact = (torch.load(tmp_path / f"{name}-0.pt")[0] for name in ("mixed", "exact"))
    for name, gradient in exact.items():
        assert 0 < (mixed[name] - gradient).norm() < 0.05 * gradient.norm(), name


def test_499_test_rows_count_once_each_on_two_ranks(tmp_path, tiny_lm):
    test = write_csv(tmp_path / "test.csv", (sample_rows() + sample_rows(TEST))[:499])
    arguments = [f"pretrained={tiny_lm}", f"data.train={TRAIN}", f"data.test={test}", "data.sample=40", "baselines=[]"]
    weights_by_rank(tmp_path / "run", *arguments)
    scores, (texts, labels) = metrics(tmp_path / "run"), zip(*sample_rows(test), strict=True)
    decided = branchfit.load(tmp_path / "run", precision="fp32").predict(texts)
    assert (scores["test/rows"], round(499 * scores["test/accuracy"])) == (499, sum(map(str.__eq__, decided, labels)))


def count_work(out, arguments):
    with (
        patch.object(SentencePieceTokenizer, "train", wraps=SentencePieceTokenizer.train) as tokenizers,
        patch("branchfit.data.corpus.chunks", wraps=chunks) as corpora,
        patch.object(StateCache, "add", autospec=True, side_effect=StateCache.add) as shards,
    ):
        train_as_rank(out, arguments)
    encoded = [key for call in shards.call_args_list for key in call.args[1]]
    work = {"tokenizers": tokenizers.call_count, "corpora": corpora.call_count, "encoded": encoded}
    out.with_name(f"work-{out.name}-{os.environ['RANK']}").write_bytes(pickle.dumps(work))


def work_done(folder):
    return [pickle.loads(path.read_bytes()) for path in folder.glob("work-*")]


def test_ranks_share_the_encoding_of_cached_states(tmp_path, tiny_lm):
    arguments = [f"pretrained={tiny_lm}", *FEW_ROWS, f"cache={tmp_path / 'cache'}", "trainer.token_budget=300"]
    assert exit_codes(start_ranks(2, count_work, tmp_path / "run", arguments)) == [0, 0]
    first, second = work_done(tmp_path)
    assert first["corpora"] + second["corpora"] == 1
    assert first["encoded"] and second["encoded"]
    assert len(first["encoded"] + second["encoded"]) == len({*first["encoded"], *second["encoded"]}) == 51


def test_runs_that_start_together_build_a_tokenizer_and_a_corpus_once(tmp_path):
    arguments = [*PRETRAIN, f"cache={tmp_path / 'cache'}", "trainer.max_steps=1"]
    processes = [process for name in "ab" for process in start_ranks(1, count_work, tmp_path / name, arguments)]
    assert exit_codes(processes) == [0, 0]
    assert [sum(work[kind] for work in work_done(tmp_path)) for kind in ("tokenizers", "corpora")] == [1, 1]


def train_apart(out, arguments, on_rank_1):
    with patch("branchfit.distributed.ranks._SECONDS_TO_APPEAR", 0):
        train_as_rank(out, [*arguments, *(on_rank_1 if os.environ["RANK"] == "1" else [])])


@pytest.mark.parametrize(("setting", "message"), [("out={}/own", "on a shared disk"), ("seed=1", "different settings")])
def test_ranks_that_see_different_things_are_refused_before_training(tmp_path, setting, message):
    assert exit_codes(start_ranks(2, train_apart, tmp_path / "run", PRETRAIN, [setting.format(tmp_path)])) == [1, 1]
    assert message in (tmp_path / "error-0").read_text()
    assert not list(tmp_path.rglob("step-*"))


def train_and_check_threads(out, arguments):
    del os.environ["OMP_NUM_THREADS"]
    launch.train(compose_settings(overrides(f"out={out}", *arguments, "trainer.threads=3")))
    assert torch.get_num_threads() == 3


def test_each_rank_keeps_its_number_of_threads(tmp_path):
    assert exit_codes(start_ranks(2, train_and_check_threads, tmp_path, [*PRETRAIN, "trainer.max_steps=1"])) == [0, 0]
