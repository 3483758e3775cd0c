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
from means import print_means
from runs import train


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
        folder, seeded = options.out / f"{options.labels}-{seed}", [*shared, f"seed={seed}", texts]
        self_trained, _ = train(folder / "self-trained", *seeded)
        distilled, _ = train(folder / "distilled", *seeded, f"self_training.teacher={teacher}")
        alone = 100 * self_trained["labels_alone/test/accuracy"]
        students = {"self-trained": 100 * self_trained["test/accuracy"], "distilled": 100 * distilled["test/accuracy"]}
        found["alone"].append(alone)
        for name, score in students.items():
            found[name].append(score)
            found[f"{name}, less alone"].append(score - alone)
        print(
            f"seed {seed}: alone {alone:.1f}",
            *(f"{name} {students[name]:.1f}" for name in students),
            sep="; ",
            flush=True,
        )
    print_means(found)


if __name__ == "__main__":
    main()
