"""Write the texts of IMDB's first five samples of 1,000 labels, without their labels.

    python -m benchmarks imdb_texts DATA/imdb texts.parquet

As `data.unlabelled` they cost no encoding beyond what those samples need. The folder holds train.parquet and
test.parquet, and no text that repeats a test row is written.
"""

from pathlib import Path

from benchmarks.common.options import parser_of
from benchmarks.suite.cells import write_texts
from branchfit.core.planning.head_plans import HeadPlans
from branchfit.data.inputs import Inputs
from branchfit.settings.compose import compose_settings


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--labels", type=int, default=1000, help="in each sample")
    options = parser.parse_args()
    files = [f"data.train={options.folder / 'train.parquet'}", f"data.exclude={options.folder / 'test.parquet'}"]
    texts: list[str] = []
    for seed in range(5):
        settings = compose_settings([*files, f"data.sample={options.labels}", f"seed={seed}"])
        texts += [text for (text,) in HeadPlans(settings, Inputs(settings.data, ("train", "exclude"))).documents]
    distinct = list(dict.fromkeys(texts))
    print(f"Wrote {len(distinct):,} texts to {write_texts(options.out, distinct)}")
