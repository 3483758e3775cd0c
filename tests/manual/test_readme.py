"""The commands of the README's jobs, run in order on small files of the names that it uses.

`.ci/run` runs the two on its first screen, which install the package.
"""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from support.chat_server import answer, chat_server
from support.listening import listening
from support.runs import ROOT, SHORT_LM, TINY_ENCODER, metrics, sample_rows, write_csv

import branchfit

README = (ROOT / "README.md").read_text("utf-8")
JOBS = README[README.index("## I have labels") :]
COMMANDS = "".join(re.findall(r"```bash\n(.*?)```", JOBS, re.DOTALL)).splitlines()
# The stages would otherwise train at full size.
SHORTER = {
    "stage=pretrain": [*TINY_ENCODER, *SHORT_LM[1:], "trainer.max_steps=2"],
    "stage=finetune": [*SHORT_LM[1:], "trainer.max_steps=2"],
    "stage=classifier": ["data.sample=20", "data.folds=null", "trainer.max_steps=2", "save.report=false"],
}
THEMES = ("app", "delivery", "prices")
ROWS_A_FILE = 36


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_files():
    """Gives the rows of labels.csv, and those of the two files with no label."""
    rows = [row for row in read_csv(ROOT / "data/sample/survey_coded.csv") if row["theme"] in THEMES]
    labelled = rows[:ROWS_A_FILE]
    others = rows[-ROWS_A_FILE:]
    write_csv(Path("labels.csv"), [(row["answer"], row["theme"]) for row in labelled])
    for name in ("new.csv", "tickets.csv"):
        write_csv(Path(name), [(row["answer"], row["date"]) for row in others], ("text", "date"))
    corpus = "\n".join(text for text, _ in sample_rows())
    Path("wiki").mkdir()
    Path("wiki/all.txt").write_text(corpus, "utf-8")
    Path("tickets.txt").write_text(corpus, "utf-8")
    return labelled, others


def theme_of(asked):
    """The teacher answers as `discover` did."""
    texts = [row["text"] for row in read_csv("tickets.csv")]
    themes = map(json.loads, Path("themes.jsonl").read_text("utf-8").splitlines())
    return answer(next(theme["name"] for theme in themes if texts.index(asked.text) in theme["rows"]))


@pytest.mark.hub
@pytest.mark.skipif(os.environ.get("BRANCHFIT_TEST_HUB") != "1", reason="set BRANCHFIT_TEST_HUB=1 to download models")
def test_every_job(tmp_path, monkeypatch, branchfit_cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    labelled, others = write_files()
    printed = {}
    with chat_server(theme_of) as teacher:
        for line in COMMANDS:
            command, _, redirected = re.sub(r"http://\S+", teacher.url, line).partition(" > ")
            program, name, *arguments = shlex.split(command)
            arguments += SHORTER.get(next(iter(arguments), ""), [])
            if program == "python":
                subprocess.run([sys.executable, ROOT / name, *arguments, "data.test_sample=10"], check=True)
            elif name == "label":
                with listening(command, find_free_network_port(), tmp_path / "label.log") as said:
                    printed[name] = said
            else:
                code, printed[name], said = branchfit_cli(name, *arguments)
                assert code == 0, f"{line}\n{said}"
            if redirected:
                Path(redirected).write_text(printed[name], "utf-8")

    scored = read_csv("scored.csv")
    right = [row["predicted_label"] == given["theme"] for row, given in zip(scored, others, strict=True)]
    assert sum(right) > 0.7 * ROWS_A_FILE
    assert "Prediction: " in printed["explain"] and "charged" in printed["explain"]
    assert "0 labelled" in printed["label"]
    themes = {json.loads(line)["name"] for line in printed["discover"].splitlines()}
    assert set(branchfit.load("first-look").labels) == set(branchfit.load("student").labels) == themes
    assert teacher.asked
    shares = [json.loads(line) for line in printed["count"].splitlines()]
    assert {share["label"] for share in shares if share["group"]} == set(THEMES) and Path("shares.html").is_file()
    assert metrics(tmp_path / "runs/triage")["validation/rows"]

    names = {"texts": [row["answer"] for row in labelled], "labels": [row["theme"] for row in labelled]}
    exec(re.findall(r"```python\n(.*?)```", JOBS, re.DOTALL)[0], names)
    assert names["model"].labels == list(THEMES)
