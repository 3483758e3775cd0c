"""Nothing that a user had is lost, and the cache keeps itself in order."""

import os
import pty
import shutil
import stat
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from support.runs import SHORT_LM, TINY_ENCODER, sample_rows, train, write_csv
from support.tickets import ticket_file

import branchfit
from branchfit import BranchFitError, files
from branchfit.cache import entries, size, using
from branchfit.text.sentencepiece import SentencePieceTokenizer
from branchfit.training.classifier.stage import ClassifierStage


@pytest.fixture
def small(tmp_path, tiny_lm):
    return [f"pretrained={tiny_lm}", f"data.train={ticket_file(tmp_path, 12)}", "data.folds=null", "baselines=[]"]


def shell(line, **names):
    environment = os.environ | {name: str(value) for name, value in names.items()} | {"PYTHON": sys.executable}
    return subprocess.run(line, shell=True, env=environment, capture_output=True, text=True, timeout=300)


def test_the_old_model_stays_until_the_one_that_overwrites_it_is_whole(tmp_path, tiny_classifier, small, monkeypatch):
    run = shutil.copytree(tiny_classifier, tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(ClassifierStage, "save", lambda *_: os.write(-1, b""))
        train(run, *small, "overwrite=true")
    assert branchfit.load(run).labels == ["neg", "pos"]
    assert branchfit.load(train(run, *small, "overwrite=true")).labels == ["billing", "delivery", "quality"]


def test_a_folder_that_cannot_be_replaced_is_put_back(tmp_path, tiny_classifier, monkeypatch):
    model, replace = branchfit.load(tiny_classifier).save(tmp_path / "model"), os.replace

    def failing(source, target):
        if target == tmp_path / "model" and source.parent.suffix == files.PARTIAL:
            raise OSError("the disk went away")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(OSError, match="went away"):
        model.save(tmp_path / "model", overwrite=True)
    assert branchfit.load(tmp_path / "model").labels == model.labels


def test_predict_neither_destroys_its_input_nor_erases_a_log(tmp_path, tiny_classifier):
    rows, log = ticket_file(tmp_path, 3), tmp_path / "log"
    before = rows.read_bytes()
    log.write_text("earlier\n")
    names = {"MODEL": tiny_classifier, "ROWS": rows, "LOG": log}
    done = shell('"$PYTHON" -m branchfit predict "$MODEL" - --format csv --out "$ROWS" < "$ROWS"', **names)
    assert done.returncode == 1 and "is an input file" in done.stderr and rows.read_bytes() == before
    shell('"$PYTHON" -m branchfit predict "$MODEL" "$ROWS" --out /dev/stdout >> "$LOG"', **names)
    assert log.read_text().startswith("earlier\n") and log.read_text().count('"label"') == 3


def test_a_replaced_file_keeps_its_mode(tmp_path, tiny_classifier, branchfit_cli):
    (out := tmp_path / "out.csv").touch(0o600)
    assert branchfit_cli("predict", tiny_classifier, ticket_file(tmp_path, 3), "--out", out)[0] == 0
    assert stat.S_IMODE(out.stat().st_mode) == 0o600 and out.stat().st_size


def test_with_input_gives_the_row_as_it_was_written(tmp_path, tiny_classifier, branchfit_cli):
    row = '{"text": "fine", "id": 7, "price": 1.10, "code": "7", "seen": true, "due": null, "user": {"tags": [1, "a"]}}'
    (path := tmp_path / "rows.jsonl").write_text(row)
    assert branchfit_cli("predict", tiny_classifier, path, "--with-input")[1].startswith(f'{{"input": {row}, "label"')


def test_csv_on_a_terminal_has_no_escape_codes(tmp_path, tiny_classifier, branchfit_cli):
    screen, terminal = pty.openpty()
    rows = write_csv(tmp_path / "rows.csv", [("red \x1b[31m\x9b text", "neg")])
    assert branchfit_cli("predict", tiny_classifier, rows, "--to", "csv", "--out", os.ttyname(terminal))[0] == 0
    shown = os.read(screen, 4096).decode()
    assert "red" in shown and not {"\x1b", "\x9b"} & set(shown)
    for descriptor in (screen, terminal):
        os.close(descriptor)


def test_a_corpus_that_is_replaced_while_the_tokenizer_trains_is_not_cached(tmp_path, monkeypatch):
    corpus, fit = write_csv(tmp_path / "corpus.csv", sample_rows()[:60]), SentencePieceTokenizer.train

    def replacing(*arguments):
        write_csv(corpus, sample_rows()[60:130])
        return fit(*arguments)

    monkeypatch.setattr(SentencePieceTokenizer, "train", replacing)
    with pytest.raises(BranchFitError, match="changed while the run was reading it"):
        arguments = [*TINY_ENCODER, *SHORT_LM, f"data.train={corpus}", f"cache={tmp_path / 'cache'}"]
        train(tmp_path / "run", "stage=pretrain", *arguments)
    assert not [entry for entry in entries(tmp_path / "cache")["tokenizers"] if entry.is_dir()]


def old_entry(cache, name, age):
    (entry := cache / "tokens" / name).mkdir(parents=True)
    (entry / "ids").write_bytes(bytes(1_000_000))
    os.utime(entry, (time.time() - age,) * 2)
    return entry


def test_a_run_trims_what_was_used_longest_ago_and_what_killed_runs_left(tmp_path, small):
    cache = tmp_path / "cache"
    names = ("a" * 32, "b" * 32, f".{'c' * 12}.partial", "notes")
    found = [old_entry(cache, name, age) for name, age in zip(names, (200, 100, 50, 300), strict=True)]
    train(tmp_path / "run", *small, f"cache={cache}", "cache_limit_gb=0.0015")
    assert [entry.exists() for entry in found] == [False, True, False, True]
    assert sum(map(size, entries(cache)["states"])) > 0


def test_what_a_live_run_uses_is_never_trimmed(tmp_path):
    with using(tmp_path, 100):
        time.sleep(0.02)
        entry = old_entry(tmp_path, "a" * 32, 0)
        time.sleep(0.02)
        with using(tmp_path, 0):
            pass
        assert entry.exists()
    with using(tmp_path, 0):
        pass
    assert not entry.exists()


def test_a_cache_that_cannot_be_written_names_its_setting(tmp_path, small):
    # Not by permissions, which do not bind root.
    (tmp_path / "home").touch()
    with pytest.raises(BranchFitError, match="set cache= to a folder"):
        train(tmp_path / "run", *small, f"cache={tmp_path / 'home/cache'}")


def test_a_small_disk_is_told_in_a_unit_that_shows_the_need(tmp_path, small, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(BranchFitError, match=r"need [1-9][\d.]* kB, .* has 100 bytes free"):
        train(tmp_path / "run", *small, f"cache={tmp_path / 'cache'}")
