"""Each tutorial's commands, run as they are written, print the lines that it shows."""

import csv
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from support.listening import listening
from support.runs import ROOT, TRAIN, sample_rows
from support.slurm_cluster import running_cluster, wait_until

NUMBER = r"[+-]?\d+(?:[.,]\d+)*(?:e-?\d+)?"


def steps(page):
    """Each block of commands, with the output that is shown below it."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(r"```bash\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.DOTALL)


def assert_shown(shown, printed):
    """Numbers and spacing may differ, and … stands for anything."""
    shown, printed = (
        [" ".join(re.sub(NUMBER, "0", line).split()) for line in own.splitlines()] for own in (shown, printed)
    )
    for line in filter(None, shown):
        pattern = ".*".join(map(re.escape, line.split("…")))
        assert any(re.fullmatch(pattern, own) for own in printed), "\n".join([f"no line is {line!r}:", *printed])


@pytest.fixture
def checkout(tmp_path):
    for folder in ("data/sample", "slurm"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def label_and_finish(port, count):
    truth = [{"neg": "negative", "pos": "positive"}[label] for _, label in sample_rows(TRAIN)]
    with httpx.Client(
        base_url=f"http://127.0.0.1:{port}/api/", headers={"Labeller": "one"}, timeout=120, trust_env=False
    ) as page:
        for _ in range(count):
            turn = page.post("next").json()["turn"]
            action = {"kind": "label", "keys": [turn["key"]], "cell": truth[turn["row"]], "origin": turn["origin"]}
            page.post("act", json=action).raise_for_status()
        page.post("finish", params={"train": True}).raise_for_status()
        wait_until(lambda: not page.get("status").json()["finished"]["running"])
        assert page.get("status").json()["finished"]["error"] == ""


@pytest.mark.hub
@pytest.mark.skipif(os.environ.get("BRANCHFIT_TEST_HUB") != "1", reason="set BRANCHFIT_TEST_HUB=1 to download models")
def test_from_an_unlabelled_file_to_a_service(checkout):
    port = find_free_network_port()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": checkout, "env": os.environ | {"PATH": path, "no_proxy": "127.0.0.1"}}
    with ExitStack() as service:
        for command, shown in steps("tutorial_service.md"):
            if command.startswith("branchfit label"):
                with listening(command, port, checkout / "label.log", **options) as printed:
                    label_and_finish(port, 40)
            elif command.startswith("branchfit serve"):
                printed = service.enter_context(listening(command, port, checkout / "serve.log", **options))
            else:
                words = ["bash", "-ec", command.replace(":8000", f":{port}")]
                printed = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True, **options).stdout
            assert_shown(shown, printed)
    with (checkout / "opinions-labels/labelled.csv").open(encoding="utf-8-sig") as file:
        assert sum(bool(row["label"]) for row in csv.DictReader(file)) == 40


@pytest.mark.hub
@pytest.mark.skipif(os.environ.get("BRANCHFIT_TEST_HUB") != "1", reason="set BRANCHFIT_TEST_HUB=1 to download models")
def test_from_a_survey_to_a_chart(checkout):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": checkout, "env": os.environ | {"PATH": path}, "capture_output": True, "encoding": "utf-8"}
    for command, shown in steps("tutorial_survey.md"):
        done = subprocess.run(["bash", "-ec", command], **options)
        assert done.returncode == 0, done.stderr
        assert_shown(shown, done.stdout + done.stderr)
    assert len((checkout / "themes.jsonl").read_text("utf-8").splitlines()) >= 4
    with (checkout / "shares.csv").open(encoding="utf-8") as file:
        whole = {row["label"]: row for row in csv.DictReader(file) if row["date"] == "(all)"}
    # The sample's README has these.
    true_rows = {"delivery": 195, "nothing": 187, "app": 183, "prices": 145, "freshness": 120, "support": 70}
    held = [
        float(whole[theme]["low"]) <= rows / 900 <= float(whole[theme]["high"]) for theme, rows in true_rows.items()
    ]
    assert sum(held) >= 5 and max(float(row["high"]) - float(row["low"]) for row in whole.values()) < 0.08
    page = " ".join(re.sub("<[^>]+>", "", (checkout / "themes.html").read_text("utf-8")).split())
    assert re.search(r"app rose from [\d.]+% \(Mar 2025\) to [\d.]+% \(Apr 2025\)", page)


@pytest.mark.slurm
def test_from_a_corpus_to_a_classifier_on_slurm(checkout):
    commands, shown = zip(*steps("tutorial_slurm.md"), strict=True)
    with running_cluster(checkout) as cluster:
        printed = cluster.run("bash", "-ec", "exec 2>&1\n" + "echo NEXT STEP\n".join(commands), check=False)
    assert printed.returncode == 0, printed.stdout
    for own, output in zip(shown, printed.stdout.split("NEXT STEP\n"), strict=True):
        assert_shown(own, output)
