import shutil

import pytest
import torch
from support.runs import SHORT_LM, TINY_ENCODER, TRAIN, metrics, sample_rows, train, write_csv

from branchfit.core.planning.vocabulary import move_rows
from branchfit.store.encoder import find_encoder
from branchfit.text.sentencepiece import SentencePieceTokenizer

PRETRAIN = ["stage=pretrain", *TINY_ENCODER, *SHORT_LM]


def test_perplexity_falls_through_both_stages(tmp_path):
    lm = train(tmp_path / "lm", *PRETRAIN, "trainer.max_steps=150", "schedule.lr=0.03", "schedule.batch_size=32")
    tuned = train(
        tmp_path / "tuned",
        "stage=finetune",
        f"pretrained={lm}",
        *SHORT_LM,
        "trainer.max_steps=100",
        "schedule.batch_size=32",
    )
    first, second = metrics(lm), metrics(tuned)
    assert first["validation/perplexity"] < 0.95 * first["validation/perplexity_before"]
    assert second["validation/perplexity_before"] == pytest.approx(first["validation/perplexity"])
    assert second["validation/perplexity"] < second["validation/perplexity_before"]


def test_rows_move_by_piece_and_new_pieces_get_the_mean():
    rows = torch.tensor([[1.0, 0], [2, 3], [6, 0]])
    assert move_rows(rows, ["a", "b", "c"], ["c", "new", "a"]).tolist() == [[6, 0], [3, 1], [1, 0]]


def test_fine_tuning_moves_to_a_new_vocabulary(tmp_path, tiny_lm):
    (tmp_path / "pl.txt").write_text("\n".join(f"żółw {n} ogląda the film" for n in range(200)), encoding="utf-8")
    still = ["schedule.lr=1e-12", "tokenizer.vocab_size=400", f"data.train={tmp_path / 'pl.txt'}"]
    old, new = (
        find_encoder(tiny_lm),
        find_encoder(train(tmp_path / "run", "stage=finetune", f"pretrained={tiny_lm}", *still)),
    )
    kept, added = new.tokenizer.vocabulary.index("f"), new.tokenizer.vocabulary.index("ż")
    for before, after in [
        (old.load().embedding, new.load().embedding),
        (old.load_decoder()["bias"], new.load_decoder()["bias"]),
    ]:
        torch.testing.assert_close(after[kept], before[old.tokenizer.vocabulary.index("f")])
        torch.testing.assert_close(after[added], before.mean(0))


def test_another_runs_tokenizer_is_reused(tmp_path, tiny_lm):
    data = write_csv(tmp_path / "other.csv", sample_rows()[:20])
    run = train(tmp_path / "run", *PRETRAIN, f"data.train={data}", f"tokenizer.path={tiny_lm}")
    assert find_encoder(run).tokenizer.fingerprint == find_encoder(tiny_lm).tokenizer.fingerprint


def test_it_reads_train_and_unlabelled_less_the_excluded_and_never_test(tmp_path):
    rows = sample_rows()
    paths = {"train": rows[:30], "unlabelled": rows[30:50], "exclude": rows[25:35]}
    data = [f"data.{role}={write_csv(tmp_path / f'{role}.csv', own)}" for role, own in paths.items()]
    run = train(tmp_path / "run", *PRETRAIN, *data, f"data.test={tmp_path / 'absent.csv'}", "data.holdout=0")
    assert metrics(run)["train/documents"] == 40


def test_tokens_are_cached_by_content_and_rebuilt_when_cut(tmp_path, monkeypatch):
    arguments = [*PRETRAIN, f"cache={tmp_path / 'cache'}"]
    first = train(tmp_path / "first", *arguments)
    (tokens,) = (tmp_path / "cache").glob("tokens/*/tokens")
    written, content = tokens.stat().st_mtime_ns, tokens.read_bytes()
    monkeypatch.setattr(SentencePieceTokenizer, "train", None)
    train(tmp_path / "second", *arguments, f"data.train={shutil.copy(TRAIN, tmp_path)}")
    assert tokens.stat().st_mtime_ns == written
    tokens.unlink()
    tokens.write_bytes(content[:100])
    assert metrics(train(tmp_path / "third", *arguments)) == metrics(first)


def test_one_line_of_text_and_one_step_are_enough(tmp_path):
    (tmp_path / "a.txt").write_text("one short line\n")
    run = train(tmp_path / "run", *PRETRAIN, f"data.train={tmp_path / 'a.txt'}", "trainer.max_steps=1")
    assert find_encoder(run).load().widths == [24, 24, 16]
