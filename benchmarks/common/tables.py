"""Tables in Markdown, as the manual has them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np


def table_line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Each row is printed as it comes."""
    print(table_line(*header))
    print("|---" * len(header) + "|")
    for cells in rows:
        print(table_line(*cells), flush=True)
    print()


def print_by_set(figures_by_set: Iterable[tuple[str, Mapping[str, float]]]) -> None:
    """A row for each set as it comes, and then the means."""
    rows = []
    for name, figures in figures_by_set:
        if not rows:
            print(table_line("set", *figures))
            print("|---" * (1 + len(figures)) + "|")
        rows.append(list(figures.values()))
        print(table_line(f"`{name}`", *(f"{figure:.1f}" for figure in rows[-1])), flush=True)
    print(table_line("**mean**", *(f"{figure:.1f}" for figure in np.mean(rows, 0))), end="\n\n")


def mean_and_error(numbers: Sequence[float]) -> str:
    """The standard error."""
    if len(numbers) < 2:
        return ""
    return f"{np.mean(numbers):.3f} ± {np.std(numbers, ddof=1) / len(numbers) ** 0.5:.3f}"
