"""The closing lines of a benchmark that repeats over samples of labels."""

from branchfit.experiments.compare.paired import estimate


def print_means(found: dict[str, list[float]]) -> None:
    for name, values in found.items():
        mean, margin = estimate(values)
        print(f"{name}: {mean:.1f}" + (f" ± {margin:.1f}" if margin else ""))
