"""The benchmark suite's sampling, resuming and paired check, on tiny synthetic sets."""

import json
import sys
from collections import Counter

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from benchmarks.suite import __main__ as command
from benchmarks.suite.cells import draw
from benchmarks.suite.filler import with_filler
from benchmarks.suite.ledger import Ledger, Score, System
from benchmarks.suite.standings import Standings


def write_set(folder, counts):
    folder.mkdir()
    for split in ("train", "test"):
        rows = [
            {"text": f"{label} {split} {at}", "label": label} for label, count in counts.items() for at in range(count)
        ]
        parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{split}.parquet")
    return folder


@pytest.fixture
def fruit(tmp_path):
    return write_set(tmp_path / "fruit", {"apple": 100, "pear": 70, "quince": 30})


@pytest.fixture
def suite(fruit, tmp_path, monkeypatch, capsys):
    """Runs the command with a stand-in for BranchFiT. Gives its output, and the cells that the stand-in got."""

    def run(*arguments):
        seen = []

        def stand_in(cell, overrides, scratch, timed):
            seen.append(cell)
            facts = {"calibration_error": 0.1, "head_bytes": 9, "encoder": "none", "seconds": 1.0 if timed else None}
            return Score.of(cell, ["apple"] * len(cell.scored), **facts)

        monkeypatch.setattr(command, "score_branchfit", stand_in)
        words = [tmp_path, "--sets", "fruit", "--sizes", "few", "--samples", 2, "--baselines", "tfidf"]
        words += ["--results", tmp_path / "results.jsonl", "--peers", tmp_path / "peers.jsonl", *arguments]
        monkeypatch.setattr(sys, "argv", ["suite", *map(str, words)])
        command.main()
        return capsys.readouterr().out, seen

    return run


def counts(rows):
    return Counter(row.label for row in rows)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_sizes(fruit, tmp_path):
    assert counts(draw(fruit, "few", 0, "test").labelled) == {"apple": 8, "pear": 8, "quince": 8}
    assert counts(draw(fruit, "more", 0, "test").labelled) == {"apple": 64, "pear": 64, "quince": 30}
    assert counts(draw(fruit, "few", 0, "alike").scored) == {"apple": 22, "pear": 22, "quince": 22}
    many = draw(write_set(tmp_path / "many", {f"class{at}": 50 for at in range(21)}), "few", 0, "test")
    assert set(counts(many.labelled).values()) == {5}
    assert len(many.scored) == 1000


def test_samples_differ_and_share_their_test_rows(fruit):
    first, second = (draw(fruit, "few", sample, "test") for sample in range(2))
    assert first == draw(fruit, "few", 0, "test")
    assert first.scored == second.scored
    assert first.labelled not in (second.labelled, draw(fruit, "few", 0, "train").labelled)


@pytest.mark.parametrize("size", ["none", "few", "more"])
@pytest.mark.parametrize("on", ["train", "alike"])
def test_choosing_scores_other_training_rows_and_needs_no_test_file(fruit, size, on):
    (fruit / "test.parquet").unlink()
    cell = draw(fruit, size, 0, on)
    learned = {row.text for row in cell.labelled} | set(cell.unlabelled)
    assert learned and cell.scored
    assert learned.isdisjoint(row.text for row in cell.scored)


def test_filler_stands_before_the_same_rows_and_keeps_out_of_the_peers_file(suite, fruit, tmp_path):
    cell = draw(fruit, "partly", 0, "test")
    longer = with_filler(cell, 85)
    for plain, rows in ((cell.labelled, longer.labelled), (cell.scored, longer.scored)):
        assert [(row.text.split(maxsplit=85)[-1], row.label) for row in rows] == plain
    assert [text.split(maxsplit=85)[-1] for text in longer.unlabelled] == cell.unlabelled
    assert "| `fruit` |" in suite("--filler", 85)[0]
    assert not (tmp_path / "peers.jsonl").exists()


def test_every_system_gets_the_same_rows_and_no_text_is_kept(suite, tmp_path):
    suite("--run", "ours=a=1")
    peers, results = tmp_path / "peers.jsonl", tmp_path / "results.jsonl"
    assert [record["rows"] for record in records(peers)] == [record["rows"] for record in records(results)]
    assert "apple" not in peers.read_text()


def test_a_rerun_scores_only_what_is_missing(suite, fruit, tmp_path):
    table, seen = suite("--run", "ours=a=1")
    assert len(seen) == 2
    assert suite("--run", "ours=a=1") == (table, [])
    assert len(records(tmp_path / "peers.jsonl")) == 2
    results = tmp_path / "results.jsonl"
    results.write_bytes(results.read_bytes()[:-20])
    assert [cell.sample for cell in suite("--run", "ours=a=1")[1]] == [1]
    assert not suite("--run", "renamed=a=1")[1]
    assert not suite("--run", "ours=a=2", "--show")[1]
    for change in (["ours=a=2"], ["ours=a=1", "--again"], ["ours=a=1", "--timed"]):
        assert len(suite("--run", *change)[1]) == 2
    parquet.write_table(parquet.read_table(fruit / "test.parquet").slice(1), fruit / "test.parquet")
    assert len(suite("--run", "ours=a=1")[1]) == 2


def test_the_table_names_a_set_that_is_under_a_baseline(suite):
    table, _ = suite("--run", "ours=a=1")
    assert "| `fruit` | 100.0 | 50.0 |" in table
    assert "on 1 of 1 sets: `fruit` -50.0 ± 3.5 (TF-IDF)" in table


@pytest.mark.parametrize(("wrong", "under"), [(6, False), (7, True)])
def test_a_gap_must_pass_two_points_and_the_standard_error(fruit, tmp_path, wrong, under):
    """Of 200 rows, 6 are 3 ± 1.2 points and 7 are 3.5 ± 1.3. Three samples on the same rows make that no surer."""
    cells = [draw(fruit, "few", sample, "test") for sample in range(3)]
    mistakes = {System("", "tfidf"): 50, System("", "mean"): 0, System("", "branchfit"): wrong}
    ledger, facts = Ledger(), {"calibration_error": 0, "head_bytes": 0, "encoder": ""}
    for cell in cells:
        for system, count in mistakes.items():
            ledger.add(tmp_path / "scores.jsonl", cell, system, Score(np.arange(200) >= count, facts))
    table = "\n".join(Standings(cells, list(mistakes), ledger).lines())
    assert f"on {int(under)} of 1 sets" in table
