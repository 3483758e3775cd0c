"""`discover` beside BERTopic on the same vectors, and its memory on many texts.

    python -m benchmarks themes DATA [--split train] [--rows 200 --sets suite/ag_news --seeds 1]
    python -m benchmarks themes DATA --memory 100000

`pip install bertopic` adds the peer. The first prints the adjusted mutual information with the true classes, with
their number given and without, and the CPU seconds beyond encoding the texts. Ours include encoding candidate names.
BERTopic has its defaults, and its outliers go to the topic with the nearest vector. It is given the number in both ways
that its manual has: by merging topics, and by k-means in place of HDBSCAN. Its import and its first fit, in which Numba
compiles, are not timed. Its figures are means over the seeds. Ours use no random numbers.

The second runs the whole command on distinct texts, each two of `ag_news` joined. The encoder is loaded, and encodes
the first chunk. The later vectors are those again with noise, so that it takes a minute.
"""

import os
import resource
import sys
import tempfile
import time
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow
import torch
from pyarrow import parquet
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_mutual_info_score

from benchmarks.common.options import parser_of
from branchfit.cli.app import app
from branchfit.labelling import embedding
from branchfit.labelling.themes.discovery import DistinctTexts, find_themes

SETS = ("suite/banking77", "suite/clinc150", "suite/ag_news", "field/products", "suite/sib200_zho", "suite/sib200_rus")
COLUMNS = ("given: ours", "BERTopic, merged", "BERTopic, k-means", "chosen: ours", "BERTopic")
COLUMNS += ("themes: ours", "BERTopic", "seconds: ours", "BERTopic")


class TimedEmbedder(embedding.Embedder):
    seconds_on_texts = 0

    def embed(self, documents, keep=False):
        """The texts' vectors are kept, and the candidate names' are not."""
        started = time.process_time()
        embedded = super().embed(documents, keep)
        self.seconds_on_texts += keep * (time.process_time() - started)
        return embedded


def read(path, count):
    table = parquet.read_table(path)
    table = table.take(np.random.default_rng(0).permutation(len(table))[:count])
    return table["text"].to_pylist(), table["category" if "category" in table.column_names else "label"].to_pylist()


def ours(documents, embedder, n):
    """Each text's theme, and the seconds."""
    embedder.seconds_on_texts = 0
    started = time.process_time()
    themes = find_themes(DistinctTexts.of(documents), embedder, n)
    seconds = time.process_time() - started - embedder.seconds_on_texts
    theme_of = {row: theme.name for theme in themes for row in theme.rows}
    return [theme_of.get(row, "") for row in range(len(documents))], seconds


def bertopic(texts, vectors, n, seed):
    """Each text's topic after merging to `n`, by k-means, and with no number given. Then the last one's seconds."""
    from bertopic import BERTopic
    from umap import UMAP

    def assigned():
        if -1 not in model.topics_ or set(model.topics_) == {-1}:
            return model.topics_
        return model.reduce_outliers(texts, model.topics_, strategy="embeddings", embeddings=vectors)

    started = time.process_time()
    # BERTopic's own settings of UMAP, with a seed.
    reducer = UMAP(n_neighbors=15, n_components=5, min_dist=0.0, metric="cosine", random_state=seed)
    model = BERTopic(language="multilingual", umap_model=reducer).fit(texts, vectors)
    chosen = assigned()
    seconds = time.process_time() - started
    by_k_means = KMeans(n, random_state=seed).fit_predict(reducer.embedding_)
    # It counts the outliers as a topic.
    model.reduce_topics(texts, n + (-1 in model.topics_))
    return assigned(), by_k_means, chosen, seconds


def compare(options):
    print("| set | rows | classes |", " | ".join(COLUMNS), "|")
    table = []
    for folder in options.sets:
        texts, labels = read(options.data / folder / f"{options.split}.parquet", options.rows)
        n = len(set(labels))
        documents = [(text,) for text in texts]
        embedder = TimedEmbedder("auto", documents)
        vectors = embedder.embed(documents, keep=True).means.numpy()
        has_peer = find_spec("bertopic")
        if has_peer and not table:
            bertopic(texts[:200], vectors[:200], 2, 0)

        def score(clusters, labels=labels):
            return 100 * adjusted_mutual_info_score(labels, clusters)

        given, _ = ours(documents, embedder, n)
        chosen, seconds = ours(documents, embedder, None)
        runs = [bertopic(texts, vectors, n, seed) for seed in range(options.seeds) if has_peer]
        theirs = np.mean([[*map(score, run[:3]), len(set(run[2])), run[3]] for run in runs] or [[np.nan] * 5], 0)
        table.append([score(given), *theirs[:2], score(chosen), theirs[2], len(set(chosen)), theirs[3]])
        table[-1] += [seconds, theirs[4]]
        print(f"| {folder} | {len(texts)} | {n} |", " | ".join(f"{value:.1f}" for value in table[-1]), "|", flush=True)
    print("| mean | | |", " | ".join(f"{value:.1f}" for value in np.mean(table, 0)), "|")


def measure_memory(options):
    news, _ = read(options.data / "suite/ag_news/train.parquet", None)
    pairs = np.random.default_rng(0).integers(len(news), size=(options.memory, 2))
    encode = embedding.mean_vectors
    first_chunk = []

    def with_noise(states, documents):
        if not first_chunk:
            first_chunk.append(encode(states, documents))
        vectors = first_chunk[0][torch.randint(len(first_chunk[0]), [len(documents)])]
        return vectors + 0.5 * first_chunk[0].std(0) * torch.randn_like(vectors)

    with tempfile.TemporaryDirectory() as folder, patch.object(embedding, "mean_vectors", with_noise):
        # The made-up vectors must stay out of the usual cache.
        os.environ["BRANCHFIT_CACHE"] = f"{folder}/cache"
        parquet.write_table(pyarrow.table({"text": [f"{news[a]} {news[b]}" for a, b in pairs]}), f"{folder}/a.parquet")
        with open(f"{folder}/themes.jsonl", "w") as output, redirect_stdout(output):
            app(["discover", f"{folder}/a.parquet"], standalone_mode=False)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(f"{options.memory:,} texts: a peak of {gigabytes:.2f} GB, and {usage.ru_utime:.0f} CPU seconds")


def main():
    parser = parser_of(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--split", default="test")
    parser.add_argument("--rows", type=int, default=2000, help="at most, of each set")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--memory", type=int, metavar="TEXTS")
    options = parser.parse_args()
    (measure_memory if options.memory else compare)(options)
