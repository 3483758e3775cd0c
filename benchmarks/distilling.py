"""What a teacher adds to a head on the bundled encoder, when both have the same labels.

    python benchmarks/distilling.py DATA/imdb texts.parquet COMPARISON runs/distilling

The folder holds train.parquet and test.parquet. COMPARISON is the output of sweeps/comparisons/self_training.yaml,
run with save.encoder=true. Its self-trained runs are the teachers. Each sample of labels has its own, which is why this
is no file for `branchfit compare`. Run it again to resume.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import yaml
from runs import train

from branchfit.experiments.paired import estimate


def teachers(comparison: Path, labels: int) -> dict[int, Path]:
    """The finished self-trained runs with that many labels, by their seeds."""
    runs = [path.parent for path in comparison.glob("runs/*/metrics.json")]
    settings = {run: yaml.safe_load((run / "config.yaml").read_bytes()) for run in runs}
    return {
        own["seed"]: run
        for run, own in settings.items()
        if own["data"]["sample"] == labels and own["self_training"]["rounds"]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", type=Path, help="the unlabelled texts")
    parser.add_argument("comparison", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--labels", type=int, default=100)
    options = parser.parse_args()
    by_seed = teachers(options.comparison, options.labels)
    if not by_seed:
        parser.error(f"{options.comparison} has no finished self-trained run with {options.labels} labels")
    test, texts = options.folder / "test.parquet", f"data.unlabelled={options.texts}"
    shared = [f"data.train={options.folder / 'train.parquet'}", f"data.sample={options.labels}"]
    shared += [f"data.test={test}", f"data.exclude={test}", "data.test_sample=3000"]
    shared += ["baselines=[]", "save.report=false", "trainer.validations=1"]
    found: dict[str, list[float]] = defaultdict(list)
    for seed, teacher in sorted(by_seed.items()):
        students = {"alone": [], "self-trained": [texts], "distilled": [texts, f"self_training.teacher={teacher}"]}
        for name, own in students.items():
            metrics, _ = train(options.out / f"{options.labels}-{seed}" / name, *shared, f"seed={seed}", *own)
            found[name].append(100 * metrics["test/accuracy"])
            if own:
                found[f"{name}, less alone"].append(found[name][-1] - found["alone"][-1])
        print(f"seed {seed}:", "; ".join(f"{name} {found[name][-1]:.1f}" for name in students), flush=True)
    for name, values in found.items():
        mean, margin = estimate(values)
        print(f"{name}: {mean:.1f}" + (f" ± {margin:.1f}" if margin else ""))


if __name__ == "__main__":
    main()
