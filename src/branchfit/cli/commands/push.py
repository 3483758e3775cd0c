"""`branchfit push`."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from branchfit.cli import options
from branchfit.console import log

if TYPE_CHECKING:
    from branchfit.store.head import SavedHead

commands = Typer()


@commands.command()
def push(
    model: options.ModelFolder,
    name: Annotated[str, Argument(metavar="OWNER/NAME", help="The repository; it is made if it is missing.")],
    public: Annotated[bool, Option("--public", help="Let anyone download it; private by default.")] = False,
    ngrams: Annotated[bool, Option(help="Keep the n-grams, which hold words of the training text.")] = True,
    head: options.Heads = None,
) -> None:
    """Upload a model and its card to the Hugging Face hub. hf:OWNER/NAME then loads it."""
    from branchfit.inference.classifier import Classifier
    from branchfit.store.encoder import HUB
    from branchfit.store.head import head_files
    from branchfit.store.hub.card import has_ngrams, model_card
    from branchfit.store.hub.upload import check_name, upload

    check_name(name := name.removeprefix(HUB))
    loaded = options.open_model(model, "cpu", "fp32", None)
    present = list(head_files(loaded.folder))
    # A language model has none, and is shared to be a `pretrained=`.
    heads = loaded.load_heads(head or ()) if present or head else {}
    worded = [own for own in heads if has_ngrams(heads[own])]
    if worded and ngrams:
        log.warning("the model's n-grams hold words of the training text: to leave them out, add --no-ngrams")
    if lost_ngrams := bool(worded) and not ngrams:
        heads |= {own: _without_ngrams(heads[own]) for own in worded}
    classifier = Classifier(loaded, heads)
    scores = classifier.scores
    if len(present) == 1:
        # The scores of a run with one head do not name it.
        scores |= {key.replace("/", f"/{present[0]}/", 1): score for key, score in scores.items()}
    with tempfile.TemporaryDirectory() as scratch:
        classifier.save(folder := Path(scratch) / "model")
        card = model_card(name, loaded.saved.manifest.name, heads, scores, lost_ngrams)
        (folder / "README.md").write_bytes(card.encode())
        done = upload(folder, name, public)
    if lost_ngrams:
        log.warning(
            "without its n-grams the model predicts differently, and has no cut-offs for review: "
            f"score it with branchfit evaluate {HUB}{name}"
        )
    if done.replaced and not ngrams:
        log.warning(f"earlier revisions of {name} keep any n-grams that they had: push to a new name to share none")
    if public and done.private:
        log.warning(f"{name} was private, and stays so: make it public in its settings on the hub")
    log.info(f"Pushed to {name}, which is {'private' if done.private else 'public'}. This revision loads as:")
    print(f"{HUB}{name}@{done.commit}")


def _without_ngrams(head: "SavedHead") -> "SavedHead":
    """What was measured of its answers no longer holds, so that goes too."""
    if terms := head.readout.terms:
        terms.keys, terms.idf, terms.ngram_weight = terms.keys[:0], terms.idf[:0], terms.ngram_weight[:0]
    if not head.summary:
        return head
    evidence = head.summary.evidence.model_copy(update={"cut_offs": (), "predicted": ()})
    return replace(head, summary=replace(head.summary, evidence=evidence))
