"""The runtime in a clean environment: its size, its agreement with BranchFiT, and its cold start.

python benchmarks/runtime.py MODEL DATA/imdb/test.parquet [--work DIR] [--only size difference start long]

With --work, the environment and the exported file are kept there, and used again.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from pyarrow import parquet
from runs import branchfit, measure

# Both packages run it, so that their answers are gathered alike.
ANSWERS = """
import json, sys
import {package} as package
model, texts = package.load(sys.argv[1], {options}), json.load(sys.stdin)
explained = [[list(token.contributions.values()) for token in model.explain(text).tokens] for text in texts[::10]]
json.dump([model.predict(texts), model.predict_proba(texts).tolist(), sum(explained, [])], sys.stdout)
"""
ONE_ANSWER = "import sys, branchfit_runtime; branchfit_runtime.load(sys.argv[1]).predict([open(sys.argv[2]).read()])"


def size(environment: Path) -> None:
    files = [path for path in environment.rglob("*") if path.is_file() and not path.is_symlink()]
    print(f"environment, with pip: {sum(path.stat().st_size for path in files) / 1e6:.0f} MB")
    assert not {"torch", "transformers"} & {
        path.parent.name for path in files if path.parent.parent.name == "site-packages"
    }


def difference(python: Path, file: Path, model: str, texts: list[str]) -> None:
    def answers(python: object, location: object, **names: str) -> list[list]:
        command = [str(python), "-c", ANSWERS.format(**names), str(location)]
        return json.loads(subprocess.check_output(command, input=json.dumps(texts), text=True))

    ours = answers(python, file, package="branchfit_runtime", options="")
    theirs = answers(sys.executable, model, package="branchfit", options="device='cpu'")
    print(f"equal labels: {sum(a == b for a, b in zip(ours[0], theirs[0], strict=True))} of {len(texts)}")
    for name, *tables in zip(("probability", "contribution"), ours[1:], theirs[1:], strict=True):
        largest = max(abs(a - b) for rows in zip(*tables, strict=True) for a, b in zip(*rows, strict=True))
        print(f"largest difference in a {name}: {largest:.1e}")


def start(python: Path, file: Path, repeats: int) -> None:
    (text := file.with_name("short.txt")).write_text("My invoice is too high.")
    commands = {
        "one answer": (python, "-c", ONE_ANSWER, file, text),
        "import torch": (sys.executable, "-c", "import torch"),
    }
    # In turn, so that both meet the same load. The first round only fills the disk's cache.
    rounds = [[measure(*command) for command in commands.values()] for _ in range(repeats + 1)][1:]
    for name, costs in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds = [cost.seconds for cost in costs]
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name}: {statistics.median(seconds):.2f} s ({spread}), {costs[0].megabytes:,.0f} MB")


def long(python: Path, file: Path, texts: list[str]) -> None:
    for characters in (20_000, 200_000):
        (text := file.with_name("long.txt")).write_text(" ".join(texts)[:characters])
        cost = measure(python, "-c", ONE_ANSWER, file, text)
        print(f"{characters:,} characters: {cost.seconds:.0f} s, {cost.megabytes:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("texts")
    parser.add_argument("--work", type=Path)
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=(all_ := ["size", "difference", "start", "long"]), default=all_)
    options = parser.parse_args()
    texts = parquet.read_table(options.texts, columns=["text"])["text"].to_pylist()
    with tempfile.TemporaryDirectory() as scratch:
        work = options.work or Path(scratch)
        python, file = work / "venv/bin/python", work / "model.onnx"
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", work / "venv"], check=True)
            subprocess.run(
                [python, "-m", "pip", "install", "-q", Path(__file__).resolve().parents[1] / "runtime"], check=True
            )
        if not file.exists():
            cost = branchfit("export", options.model, file)
            print(f"export: {cost.seconds:.0f} s, {cost.megabytes:,.0f} MB")
        print(f"file: {file.stat().st_size / 1e6:.0f} MB")
        if "size" in options.only:
            size(work / "venv")
        if "difference" in options.only:
            rows = texts[: options.rows]
            difference(python, file, options.model, [" ".join(rows[:10]), *rows, *(row[:60] for row in rows)])
        if "start" in options.only:
            start(python, file, options.repeats)
        if "long" in options.only:
            long(python, file, texts)


if __name__ == "__main__":
    main()
