"""What of a model reveals its training text, and a head without those parts.

N-gram hashes are reversed by trying the vocabulary, and excerpts are chosen by a list of tokens. The mean state of one
or two rows gives their words away to anyone who has the encoder. An encoder that was trained on the text has its words
in its vocabulary, or in the embeddings that differ from the public ones, and a language model can recite it.
"""

from collections.abc import Mapping
from dataclasses import replace

from branchfit.files import shipped
from branchfit.nn.summary import PackedClusters, Summary
from branchfit.nn.wordless import has_ngrams, without_ngrams
from branchfit.store.encoder import SavedEncoder, find_encoder
from branchfit.store.head import SavedHead
from branchfit.store.hub.card import SharedHead
from branchfit.text.hub import HubTokenizer

FEWEST_ROWS_IN_A_CLUSTER = 3
# Texts like the rows of a dropped cluster become novel. With many of those, `drift` would raise false alarms.
MOST_SHARE_DROPPED = 0.02
_TRAINING_IN_A_NAME = (", fine-tuned", ", trained with a classifier")


def is_public(encoder: SavedEncoder) -> bool:
    """Whether it is the bundled encoder or a hub model, as it was published."""
    manifest = encoder.manifest
    if manifest.tokenizer != HubTokenizer.kind:
        return encoder.fingerprint == find_encoder(shipped("data") / "encoder").fingerprint
    # Before release 0.3, only the name said so.
    return not (manifest.trained or manifest.name.endswith(_TRAINING_IN_A_NAME))


def shared_head(head: SavedHead, run_scores: Mapping[str, float], whole: bool) -> SharedHead:
    """Unless it is shared `whole`, it keeps no text, and only the scores and cut-offs that hold for what is left."""
    # Whoever guesses a text can confirm it by its hash. Any relatives would be saved with it, as they are.
    head = replace(head.alone(), learned=None)
    if whole:
        return SharedHead(head, run_scores)
    excerpts = head.description.excerpts
    loses_excerpts = bool(excerpts and excerpts.ids)
    # A summary of excerpts would find whole texts novel.
    summary = _without_small_clusters(head.summary) if head.summary and not loses_excerpts else None
    lost_summary = head.summary is not None and summary is None
    if not (has_ngrams(head.readout) or loses_excerpts):
        return SharedHead(replace(head, summary=summary), run_scores, lost_summary=lost_summary)
    # What was measured without the n-grams no longer holds once the head has learned corrections, or reads whole texts.
    measured = None
    if head.summary and not (head.summary.evidence.corrections or loses_excerpts):
        measured = head.summary.evidence.wordless
    if summary:
        remeasured = {
            "cut_offs": measured.cut_offs if measured else (),
            "label_cut_offs": measured.label_cut_offs if measured else (),
            "predicted": measured.predicted if measured else (),
            "wordless": None,
        }
        summary = replace(summary, evidence=summary.evidence.model_copy(update=remeasured))
    scores = {"rows": measured.rows, **measured.scores} if measured else {}
    readout = without_ngrams(head.readout) if has_ngrams(head.readout) else head.readout
    description = head.description.model_copy(update={"excerpts": None if loses_excerpts else excerpts})
    return SharedHead(
        replace(head, description=description, readout=readout, summary=summary),
        {f"validation/{metric}": score for metric, score in scores.items()},
        lost_ngrams=has_ngrams(head.readout),
        lost_excerpts=loses_excerpts,
        lost_summary=lost_summary,
    )


def _without_small_clusters(summary: Summary) -> Summary | None:
    clusters = summary.clusters
    kept = clusters.rows.round() >= FEWEST_ROWS_IN_A_CLUSTER
    if clusters.rows[~kept].sum() > MOST_SHARE_DROPPED * clusters.rows.sum():
        return None
    unadapted = summary.unadapted and _without_small_clusters(summary.unadapted)
    if kept.all():
        return replace(summary, unadapted=unadapted)
    # Packed anew, since the old centre less the kept clusters would give the dropped ones back.
    packed = PackedClusters.of(clusters._replace(rows=clusters.rows[kept], outputs=clusters.outputs.rows(kept)))
    return Summary.of(packed, summary.evidence, clusters.outputs.logits.shape[1], unadapted)
