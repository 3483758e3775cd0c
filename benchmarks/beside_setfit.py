"""BranchFiT beside SetFit (Tunstall et al., 2022), on the same encoder and samples: accuracy and time.

    benchmarks/peers_env.sh PEERS
    python benchmarks/beside_setfit.py DATA/trec --peer PEERS/bin/python --labels 100

The folder holds train.parquet and test.parquet. A time is a whole process: it starts, trains, and scores the test rows.
Both sides take OMP_NUM_THREADS and their default precision. SetFit cuts a text at the model's length.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

from huggingface_hub import snapshot_download
from means import print_means
from pyarrow import parquet
from runs import measure, train
from sklearn.model_selection import train_test_split

from branchfit.data.readers.rows import repeat_key

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", help="the Python of the environment that has SetFit. Without it, only BranchFiT runs")
    parser.add_argument("--schedule", default="head_only")
    parser.add_argument("--labels", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    test = options.folder / "test.parquet"
    table = parquet.read_table(options.folder / "train.parquet")
    tested = {repeat_key((text,)) for text in parquet.read_table(test)["text"].to_pylist()}
    table = table.filter([repeat_key((text,)) not in tested for text in table["text"].to_pylist()])
    # Neither side's time holds the download.
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    found: dict[str, list[float]] = defaultdict(list)
    for seed in range(options.seeds):
        rows, _ = train_test_split(
            range(len(table)), train_size=options.labels, stratify=table["label"], random_state=seed
        )
        with tempfile.TemporaryDirectory() as scratch:
            sample, score = Path(scratch) / "sample.parquet", Path(scratch) / "score.json"
            parquet.write_table(table.take(rows), sample)
            shared = [f"data.train={sample}", f"data.test={test}", f"pretrained=hf:{MODEL}", f"seed={seed}"]
            # Without the baselines and the report, which SetFit does not make.
            shared += ["baselines=[]", "save.report=false", f"cache={scratch}/cache"]
            metrics, ours = train(Path(scratch) / "run", *shared, f"schedule={options.schedule}")
            own = {"BranchFiT, %": 100 * metrics["test/accuracy"], "BranchFiT, s": ours.seconds}
            if options.peer:
                script = Path(__file__).with_name("with_setfit.py")
                own["SetFit, s"] = measure(options.peer, script, MODEL, sample, test, seed, score).seconds
                own["SetFit, %"] = 100 * json.loads(score.read_bytes())["accuracy"]
                own["difference"] = own["BranchFiT, %"] - own["SetFit, %"]
        print(f"seed {seed}:", "; ".join(f"{name} {value:.1f}" for name, value in own.items()), flush=True)
        for name, value in own.items():
            found[name].append(value)
    print_means(found)


if __name__ == "__main__":
    main()
