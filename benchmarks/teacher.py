"""A student against its teacher, through `fit --teacher` and `predict --teacher` and a server on loopback.

    python -m benchmarks teacher stored DATA       # Banking77, with two language models' stored answers
    python -m benchmarks teacher simulated DATA    # the ten sets, with a teacher who is wrong on a fifth of the rows

DATA holds `field/` and `suite/`. Other options go to `fit`. It prints a JSON line for each run, and then the means.
"""

import json
import os
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from pyarrow import parquet
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from benchmarks.common.commands import branchfit_here
from benchmarks.common.options import parser_of
from benchmarks.suite.cells import GROUPS, shuffled, write_texts
from branchfit.labelling.embedding import Embedder
from branchfit.labelling.encoded import EncodedPool
from branchfit.labelling.pool import Pool
from branchfit.teaching.cascade import margin_of
from branchfit.teaching.rounds import Rounds
from branchfit.teaching.teacher import Request, Teacher

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.chat_server import answer, chat_server

HELD_OUT = 1000
WRONG_SHARE = 0.2
LIKE_CLASSES = 3
TINY = ["--pretrained", "bundled", "trainer.max_steps=2"]
# By name: the column that answers, and whether the rows are chosen.
ARMS = {
    "strong": ("strong", True),
    "strong_random": ("strong", False),
    "weak": ("weak", True),
    "person": ("label", True),
}


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("teacher", choices=["stored", "simulated"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--splits", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--sets", nargs="+", default=GROUPS["ten"])
    parser.add_argument("--on", choices=["test", "train"], default="test", help="Score on training rows to choose.")
    parser.add_argument("--budget", type=int, default=1000)
    parser.add_argument("--pool", type=int, default=2000, help="The texts of each of the ten sets to choose from.")
    parser.add_argument("--held-out", type=int, default=HELD_OUT, help="The scored texts of each of the ten sets.")
    parser.add_argument("--frozen", action="store_true", help="Score the rounds' own classifier, and skip the fit.")
    parser.add_argument("--keep", type=Path, help="A folder for the runs and the cache; a temporary one by default.")
    parser.add_argument("--tiny", action="store_true", help="A few rows, to check that it runs.")
    options, for_fit = parser.parse_known_args()
    options.for_fit = ["baselines=[]", "save.report=false", *(TINY if options.tiny else []), *for_fit]
    results = defaultdict(list)
    with TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        os.environ["BRANCHFIT_CACHE"] = str(options.keep / "cache")
        for name, scores in (stored if options.teacher == "stored" else simulated)(options):
            print(json.dumps({"run": name} | scores), flush=True)
            results[name].append(scores)
    for name, runs in results.items():
        if len(runs) > 1:
            print(json.dumps({"mean of": name} | {key: round(fmean(run[key] for run in runs), 1) for key in runs[0]}))


def stored(options):
    rows = parquet.read_table(options.data / "field/banking77_teacher/all.parquet").to_pylist()
    truth = {row["text"]: row["label"] for row in rows}
    for split in options.splits:
        texts = [rows[at]["text"] for at in np.random.default_rng(split).permutation(len(rows))]
        for arm in options.arms:
            column, is_chosen = ARMS[arm]
            answers = {row["text"]: row[column] or "" for row in rows}
            with nullcontext() if is_chosen else patch.object(EncodedPool, "suggest", random_rows):
                job = f"{arm}-{split}", texts[HELD_OUT:], texts[:HELD_OUT], answers, truth, options
                yield arm, measure(*job, with_cascade=arm == "strong")


def random_rows(texts, classes, labels, passed, count):
    """A pool's order is random."""
    return [row for row in range(texts.encoded) if row not in labels and row not in passed][:count]


def simulated(options):
    for name in options.sets:
        folder = options.data / "suite" / name
        training = shuffled(folder / "train.parquet", 0 if options.on == "test" else 1000)
        pool = training[: options.pool]
        scored = shuffled(folder / "test.parquet", "test") if options.on == "test" else training[options.pool :]
        scored = scored[: options.held_out]
        like = like_classes(training)
        answers = with_mistakes(pool, like) | with_mistakes(scored, like)
        texts = [[row.text for row in rows] for rows in (pool, scored)]
        yield name, measure(f"{name}-{options.on}", *texts, answers, dict(pool + scored), options)


def like_classes(rows):
    """For each class, the others whose words are most like its own."""
    classes = sorted({row.label for row in rows})
    members = np.array([[row.label == name for row in rows] for name in classes], float)
    centres = normalize(members @ TfidfVectorizer(sublinear_tf=True).fit_transform([row.text for row in rows]))
    nearest = np.argsort(2 * np.eye(len(classes)) - centres @ centres.T)[:, : min(LIKE_CLASSES, len(classes) // 2)]
    return {name: [classes[at] for at in others] for name, others in zip(classes, nearest, strict=True)}


def with_mistakes(rows, like):
    random = np.random.default_rng(0)
    is_wrong = random.permutation(len(rows)) < round(WRONG_SHARE * len(rows))
    return {
        row.text: str(random.choice(like[row.label])) if wrong else row.label
        for row, wrong in zip(rows, is_wrong, strict=True)
    }


def measure(name, pool, held_out, answers, truth, options, with_cascade=False):
    """Accuracies in %, on the held-out texts. The student sees only the pool's texts and the classes' names."""
    if options.tiny:
        pool, held_out = pool[:60], held_out[:20]
    folder = options.keep / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "classes.yaml").write_text(json.dumps(sorted(set(truth.values()))))
    texts, new = write_texts(folder / "pool.parquet", pool), write_texts(folder / "new.parquet", held_out)
    run = folder / "run"

    def predicted(*arguments):
        branchfit_here("predict", run, new, "--out", folder / "predicted.jsonl", *arguments)
        return [json.loads(line) for line in (folder / "predicted.jsonl").read_bytes().splitlines()]

    def accuracy(labels):
        return round(100 * fmean(label == truth[text] for label, text in zip(labels, held_out, strict=True)), 1)

    with chat_server(lambda asked: answer(answers[asked.text])) as server:
        budget = 30 if options.tiny else options.budget
        if options.frozen:
            lesson, guesses = frozen_student(Request(server.url, name, budget), pool, held_out, set(truth.values()))
            scores = {"teacher": accuracy(map(answers.get, held_out)), "student": accuracy(guesses)}
            return {"asked": lesson.asked, "doubted": len(lesson.answers) - len(lesson.taught)} | scores
        # A name of its own, so that no run finds another's answers.
        teacher = ["--teacher", server.url, "--teacher-model", name]
        arguments = ["--classes", folder / "classes.yaml", "--budget", budget, "--out", run, "overwrite=true"]
        started = time.process_time()
        branchfit_here("fit", texts, *teacher, *arguments, *options.for_fit)
        seconds = time.process_time() - started
        cascade = predicted(*teacher) if with_cascade else None
    figures = json.loads((run / "teacher/scores.json").read_bytes())
    predictions = predicted()
    alone = [line["label"] for line in predictions]
    scores = {
        "asked": figures["asked"],
        "doubted": figures["doubted"],
        "teacher": accuracy(map(answers.get, held_out)),
        "student": accuracy(alone),
        "agreement_reported": round(100 * figures["agreement"]["score"], 1),
        "agreement": round(100 * fmean(label == answers[text] for label, text in zip(alone, held_out, strict=True)), 1),
        "cpu_seconds": round(seconds),
    }
    if cascade:
        scores["cascade"] = accuracy(line["label"] for line in cascade)
        scores["cascade_sent"] = round(100 * fmean(line["source"] == "teacher" for line in cascade), 1)
        scores["sent_to_equal"] = share_to_equal(predictions, held_out, answers, truth)
    return scores


def share_to_equal(predictions, texts, answers, truth):
    """The least % of the texts, in the cascade's order, with which it is right as often as the teacher alone."""
    pairs = sorted(zip(predictions, texts, strict=True), key=lambda pair: margin_of(pair[0]))
    leads = [(line["label"] == truth[text]) - (answers[text] == truth[text]) for line, text in pairs]
    sent = next(count for count in range(len(leads) + 1) if sum(leads[count:]) >= 0)
    return round(100 * sent / len(leads), 1)


def frozen_student(request, pool, held_out, names):
    """The same rounds, and the guesses of their linear model on the frozen encoder."""
    documents = [(text,) for text in pool]
    classes = dict.fromkeys(sorted(names), "")
    texts = EncodedPool(Pool.of(enumerate(documents), {}), Embedder("auto", documents), "single_label")
    with Teacher.open(request, texts.embedder.cache) as teacher:
        lesson = Rounds(texts, classes, ["text"], budget=request.budget).ask(teacher)
    student = texts.fit(classes, lesson.taught)
    return lesson, student.decide(student.logits(texts.embedder.embed([(text,) for text in held_out], keep=True)))
