"""Every benchmark runs at a tiny size, on made-up data and a tiny encoder, so that none rots."""

import json
import os
import random
import re
import runpy
import shlex
import subprocess
import sys
import time
from contextlib import redirect_stdout
from importlib import import_module
from io import BytesIO, TextIOWrapper
from typing import NamedTuple
from unittest.mock import patch

import pyarrow
import pytest
from pyarrow import parquet
from support.encoder_zoo import hub_folder
from support.runs import ROOT, TEST, TRAIN, sample_rows
from support.topics import TOPICS

from benchmarks.__main__ import SOURCES, main
from benchmarks.common.commands import Cost, RunFailedError, measure
from benchmarks.suite.cells import GROUPS
from branchfit.store import named

PEERS = os.environ.get("BRANCHFIT_FASTAI_PYTHON")
HIGH = r"(?:[6-9]\d|100)\.\d"
"""A percentage well over chance."""
NUMBER = r"-?\d[\d.,]*"
TIMED = rf" {NUMBER} \({NUMBER}\) \|"
"""A cell of CPU and wall seconds."""


class TinyRun(NamedTuple):
    """In the arguments, {data} is laid out as docs/benchmark_data.md says, {out} is an empty folder, {lstm} is a
    classifier, {encoder} is a transformer's folder, which is also the default one, and {peers} is the peers' Python.
    """

    arguments: str
    patterns: list[str]
    """Each must be found in what it prints."""


SHORT = "trainer.max_steps=30"
ROUND = "--rounds 1 --threads 1"
TINY_RUNS = [
    TinyRun(
        f"beside_engines {{data}} {{peers}} --encoder {{encoder}} --share 0.02 {ROUND}",
        [r"short \| ONNX Runtime, fp32 .* 100.0% \|", r"short \| OpenVINO", rf"reviews \| BranchFiT, auto \| {NUMBER}"],
    ),
    TinyRun(
        f"beside_fastai {{data}} {{peers}} --small --share 0.02 {ROUND}",
        [
            rf"\| {work} \| \d+ \| fp32 \| {NUMBER} \| {NUMBER} \| {NUMBER} \("
            for work in ("predict_many", "predict_one", "head_only", "language_model", "gradual")
        ],
    ),
    TinyRun(
        f"codes {{data}} {{out}} {SHORT} --seeds 0 --labels 60",
        [rf"as saved: micro F1 {NUMBER}%", r"joined: .* impossible pairs 0.0%"],
    ),
    TinyRun(
        "corrections {data}/suite --sets emotion --labels 16 --models {out}",
        [r"update at once .* feedback in rounds", rf"\| `emotion` (\| {NUMBER} ){{5}}\|"],
    ),
    TinyRun(
        f"counting {{data}} {SHORT} --sets suite/cr --labels 30 --checked 40 --draws 3 --keep {{out}}",
        [rf"count: width {NUMBER}%, held {HIGH}%", "count by month", "shares moved far"],
    ),
    TinyRun(
        f"counting {{data}} {SHORT} --sets suite/cr --labels 30 --rows 150 --refits 1 --keep {{out}}",
        [r"30 of 150 rows checked and learned. Held [2-4] of 4"],
    ),
    TinyRun(
        "device --device cpu --small",
        [rf"{part}: [1-9][\d,]* t" for part in ("language_model", "adapter", "prediction")],
    ),
    TinyRun(
        "every_command {data}/suite/cr/train.parquet trainer.max_steps=3 baselines=[] --size 8 40",
        [
            *(rf"`{name}` \| [^|]* \|{TIMED * 4}" for name in ("predict", "explain")),
            *(
                rf"`{name}` \| [^|]* \|{TIMED * 2}"
                for name in ("fit", "start", "count", "suggest", "audit", "discover")
            ),
            *(rf"`{name}` \| [^|]* \|{TIMED}" for name in ("export", "drift")),
            rf"`update` \| 8 labels, 40 texts \|{TIMED * 3}",
        ],
    ),
    TinyRun(
        "faithfulness {data} {out} --sets tweet_rationales --samples 1 --rows 12 --labels 24",
        [r"\| tweet_rationales \| 12 \| 0\.\d+ ± ", "12 of them with marked spans"],
    ),
    TinyRun(
        f"field {{data}}/field {SHORT} --sets issues_react patient_comments products --labels 60 --effort quick",
        [
            rf"`issues_react` \| test macro_f1 \| {HIGH} \| {HIGH} \| {NUMBER} \|",
            rf"`patient_comments` \| test micro_f1 \| {NUMBER} \| {HIGH} \| {NUMBER} \|",
            rf"`products` \| test category/accuracy \| {HIGH} \| {HIGH} \| {NUMBER} \|",
        ],
    ),
    TinyRun(
        f"finetuning {{data}}/suite {SHORT} --sets cr --encoder {{encoder}} --rate 0.01 --epochs 12"
        " --results {out}/results.jsonl",
        [rf"\| `cr` \| {HIGH} \| {HIGH} \| [+-]{NUMBER} ± "],
    ),
    TinyRun("imdb_texts {data}/imdb {out}/texts.parquet --labels 20", [r"Wrote [2-9]\d texts"]),
    TinyRun("labelling {data}/suite loop --sets cr --seeds 1 --budget 40", [rf"\| `cr` \| {HIGH} \| {HIGH} \|"]),
    TinyRun("labelling {data}/suite audit --sets cr --seeds 1", [r"\| `cr` \| (?:[3-9]\d|100)\.\d \|"]),
    TinyRun(
        "lstm_faithfulness {lstm} {data}/imdb/test.parquet --rows 4 --draws 1",
        [r"against the logits: \d\.\de-(0[5-9]|1)", rf"gradient × input \| {NUMBER} ± "],
    ),
    TinyRun(
        "ranks {data}/imdb/train.parquet encoder.embedding=16 encoder.hidden=24 tokenizer.vocab_size=500"
        " schedule.batch_size=4 --ranks 1 --steps 5",
        [rf"1 +{NUMBER} +1.00"],
    ),
    TinyRun(
        "review {data}/suite --sets cr --labels 60 --models {out}",
        [rf"\| `cr` \| {HIGH} \| {NUMBER} \| [\d.]* \| {NUMBER} \| {NUMBER} \|"],
    ),
    TinyRun(
        "scale {data}/imdb/train.parquet --share 0.002",
        [r"1,000 kB of text: \d+ s", r"500 rows: \d+ s", r"2,000 texts: \d+ s", rf"time per row × {NUMBER}"],
    ),
    TinyRun(
        "serving clients {lstm} {data}/imdb --texts 8 --clients 2 --seconds 1",
        [r"requests +[1-9]", r"errors +0", r"answers off by more than 1e-4 +0"],
    ),
    TinyRun(
        "serving heads {lstm} {data}/imdb --texts 8 --clients 2 --heads 3 --rounds 1",
        [r"heads asked for +3", r"errors +0"],
    ),
    TinyRun(
        f"suite {{data}}/suite --sets cr --sizes few --samples 1 --run 'fit=experiment=auto {SHORT}' --timed"
        " --encoder {encoder} --results {out}/results.jsonl --peers {out}/peers.jsonl",
        [rf"\| `cr` \| {HIGH} \| {NUMBER} \| {HIGH} \|", "mean time"],
    ),
    TinyRun(
        "suite {data}/suite --sets cr --sizes few --samples 1 --baselines --setfit {peers} --setfit-encoder {encoder}"
        " --results {out}/results.jsonl --peers {out}/peers.jsonl",
        [r"\| set \| SetFit \|", rf"\| `cr` \| {NUMBER} \|"],
    ),
    TinyRun("teacher stored {data} --tiny --splits 0 --arms strong", [r'"asked": 30', r'"teacher": 100.0']),
    TinyRun("teacher simulated {data} --tiny --sets cr --frozen", [r'"asked": 30', rf'"student": {NUMBER}']),
    TinyRun("themes {data} --sets suite/cr --rows 100", [rf"\| suite/cr \| 100 \| 2 \| {NUMBER} \|"]),
    TinyRun("themes {data} --memory 200", [rf"200 texts: a peak of {NUMBER} GB"]),
]


def name_of(run):
    return run.arguments.split()[0]


def made_up_rows(count, seed):
    """Three words of a topic among common ones. Each row has the columns of every set but `patient_comments`."""
    draw = random.Random(seed)
    common = "we saw that it was there again last week with some very old people from town".split()  # noqa: SIM905
    for place in range(count):
        topic = list(TOPICS)[place % len(TOPICS)]
        telling = " ".join(draw.sample(TOPICS[topic].split(), 3))
        text = " ".join([telling, *draw.sample(common, 5)])
        yield {
            "text": text,
            "label": topic,
            "spans": [[0, len(telling)]],
            "month": str(place // len(TOPICS) % 2),
            "question": "What did you like?",
            "category": "home" if topic in ("food", "family") else "away",
            "subcategory": topic,
            "strong": topic,
            "weak": topic if place % 5 else "",
        }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def write(name, rows):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pyarrow.Table.from_pylist(rows), folder / name)

    for split, count, reviews in (("train", 300, TRAIN), ("test", 100, TEST)):
        rows = list(made_up_rows(count, split))
        for name in (*GROUPS["ten"], "tweet_rationales"):
            write(f"suite/{name}/{split}.parquet", rows)
        write(f"field/products/{split}.parquet", rows)
        write(f"field/patient_comments/{split}.parquet", [row | {"label": [row["label"], "all"]} for row in rows])
        issues = [{"title": "A report", "body": row["text"], "label": row["label"]} for row in rows]
        write(f"field/issues_react/{split}.parquet", issues)
        write(f"imdb/{split}.parquet", [{"text": text[:300], "label": label} for text, label in sample_rows(reviews)])
    # These two are sliced far from their start.
    write("suite/emotion/train.parquet", list(made_up_rows(1800, "more")))
    write("field/banking77_teacher/all.parquet", list(made_up_rows(1100, "all")))
    return folder


_MODULE_RUNNER = """
import json, os, runpy, sys
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    sys.argv = json.loads(line)
    runpy.run_module(sys.argv[0], run_name="__main__")
    print("done", file=answers, flush=True)
"""


@pytest.fixture
def measure_without_imports():
    """In place of a new process for each command: ours run in this one, and all the peers' in one other."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([PEERS or sys.executable, "-c", _MODULE_RUNNER], cwd=ROOT, **pipes) as peers:

        def run(*command):
            python, flag, *words = map(str, command)
            assert flag == "-m"
            began = time.perf_counter()
            if python == sys.executable:
                run_module(words)
            else:
                print(json.dumps(words), file=peers.stdin, flush=True)
                assert peers.stdout.readline() == "done\n"
            seconds = time.perf_counter() - began
            return Cost(seconds, seconds, megabytes=1)

        yield run


def run_module(words):
    with patch.object(sys, "argv", words), redirect_stdout(TextIOWrapper(BytesIO())):
        try:
            runpy.run_module(words[0], run_name="__main__")
        except SystemExit as ended:
            assert not ended.code, words


@pytest.mark.slow
@pytest.mark.parametrize("run", TINY_RUNS, ids=name_of)
def test_a_tiny_run(
    run, data, tiny_classifier, measure_without_imports, tmp_path_factory, tmp_path, monkeypatch, capsys
):
    if "{peers}" in run.arguments and not PEERS:
        pytest.skip("BRANCHFIT_FASTAI_PYTHON does not name the interpreter that benchmarks/peers_env.sh makes")
    encoder = hub_folder(tmp_path_factory, "headless")
    for default in ("ENGLISH", "MULTILINGUAL"):
        monkeypatch.setattr(named, default, f"hf:{encoder}")
    name = name_of(run)
    import_module(f"benchmarks.{name}" + ".__main__" * (SOURCES[name].stem == "__main__"))
    users = [module for title, module in sys.modules.items() if title.startswith("benchmarks.")]
    for module in users:
        if hasattr(module, "measure") and module.measure is measure:
            monkeypatch.setattr(module, "measure", measure_without_imports)
    places = {"data": data, "out": tmp_path, "lstm": tiny_classifier, "encoder": encoder, "peers": PEERS}
    monkeypatch.setattr(sys, "argv", ["benchmarks", *(word.format(**places) for word in shlex.split(run.arguments))])
    with patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "user_cache")):
        main()
    printed = capsys.readouterr().out
    assert [pattern for pattern in run.patterns if not re.search(pattern, printed)] == [], printed


def test_every_benchmark_has_a_tiny_run():
    assert set(map(name_of, TINY_RUNS)) == set(SOURCES)


def test_the_manual_names_every_benchmark_and_no_other():
    pages = [*(ROOT / "docs").glob("*.md"), ROOT / "README.md", ROOT / "benchmarks/gpu.sh"]
    manual = "\n".join(page.read_text("utf-8") for page in pages)
    assert set(re.findall(r"-m benchmarks ([a-z_]+)", manual)) == set(SOURCES)
    assert re.findall(r"benchmarks/\w+\.py", manual) == []


def test_the_command_lists_the_benchmarks_and_refuses_another_name():
    def run(*arguments):
        command = [sys.executable, "-m", "benchmarks", *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert re.findall(r"^  (\w+) +\S", run().stdout, re.MULTILINE) == sorted(SOURCES)
    refused = run("common")
    assert refused.returncode == 1
    assert refused.stderr.startswith("error: no benchmark is named 'common'")


def test_a_cost_is_that_of_the_command_alone():
    cost = measure(sys.executable, "-S", "-c", "import time; kept = b'x' * 50_000_000; time.sleep(0.5)")
    assert 0 < cost.cpu_seconds < cost.seconds - 0.4
    assert 50 < cost.megabytes < 100
    with pytest.raises(RunFailedError, match="the cause"):
        measure(sys.executable, "-S", "-c", "raise SystemExit('the cause')")
