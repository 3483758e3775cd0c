"""`branchfit push`."""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from branchfit.cli import options
from branchfit.console import log
from branchfit.errors import BranchFitError

if TYPE_CHECKING:
    from branchfit.store.hub.card import SharedHead


def push(
    model: options.ModelFolder,
    name: Annotated[str, Argument(metavar="OWNER/NAME", help="The repository; it is made if it is missing.")],
    public: Annotated[bool, Option("--public", help="Let anyone download it; private by default.")] = False,
    with_text: Annotated[
        bool,
        Option("--with-text", help="Also upload what reveals the training text: its words, and a trained encoder."),
    ] = False,
    ngrams: Annotated[
        bool | None,
        Option(help="Upload the heads whole, with their n-grams and tokens; only with --with-text by default."),
    ] = None,
    head: options.Heads = None,
) -> None:
    """Upload a model and its card to the Hugging Face hub. hf:OWNER/NAME then loads it."""
    from branchfit.inference.classifier import Classifier
    from branchfit.inference.sharing import is_public, shared_head
    from branchfit.inference.taxonomy import heads_to_read
    from branchfit.store.encoder import HUB
    from branchfit.store.head import head_files
    from branchfit.store.hub.card import model_card
    from branchfit.store.hub.upload import check_name, upload

    name = name.removeprefix(HUB)
    check_name(name)
    loaded = options.Machine("cpu", "fp32").open(model)
    present = list(head_files(loaded.folder))
    # A language model has none, and is shared to be a `pretrained=`.
    heads = heads_to_read(loaded.load_heads(head or ())) if present or head else {}
    public_encoder = is_public(loaded.saved)
    if not (public_encoder or with_text):
        raise BranchFitError(
            "this encoder is neither the bundled one nor a hub model as published, so it reveals words of the text "
            "that it was trained on: add --with-text to upload it all the same"
        )
    whole = with_text if ngrams is None else ngrams
    run_scores = Classifier(loaded, heads).scores
    shared = {
        # The scores of a run with one head do not name it.
        head_name: shared_head(saved, _scores_of(head_name if present[1:] else None, run_scores), whole)
        for head_name, saved in heads.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        Classifier(loaded, {head_name: one.head for head_name, one in shared.items()}).save(folder)
        card = model_card(name, loaded.saved.manifest.name, public_encoder, shared)
        (folder / "README.md").write_bytes(card.encode())
        done = upload(folder, name, public)
    _say_what_stayed_behind(shared.values(), f"{HUB}{name}")
    if done.replaced and not whole:
        log.info(f"Earlier revisions of {name} keep any n-grams that they had: push to a new name to share none")
    if public and done.private:
        log.warning(f"{name} was private, and stays so: make it public in its settings on the hub")
    log.info(f"Pushed to {name}, which is {'private' if done.private else 'public'}. This revision loads as:")
    print(f"{HUB}{name}@{done.commit}")


def _scores_of(head: str | None, run_scores: Mapping[str, float]) -> dict[str, float]:
    """Keyed as `test/accuracy`."""
    scores = {}
    for split in ("test", "validation"):
        prefix = f"{split}/{head}/" if head else f"{split}/"
        for key, score in run_scores.items():
            if key.startswith(prefix):
                scores[f"{split}/{key.removeprefix(prefix)}"] = score
    return scores


def _say_what_stayed_behind(heads: Collection["SharedHead"], location: str) -> None:
    if any(head.lost_ngrams for head in heads):
        log.info("The n-grams stayed behind, since they are words of the training text. --with-text uploads them")
    if any(head.lost_excerpts for head in heads):
        log.warning(
            "the tokens that choose a long text's passages stayed behind, so the shared copy reads whole texts, "
            "and cannot review them or notice drift. --with-text uploads the tokens"
        )
    if any((head.lost_ngrams or head.lost_excerpts) and not head.scores for head in heads):
        log.warning(
            "a head was not measured as it is shared, so it has no scores and no cut-offs for review: "
            f"score it with branchfit evaluate {location}"
        )
    if any(head.lost_summary and not head.lost_excerpts for head in heads):
        log.warning(
            "a head's summary stayed behind, since it would reveal the texts of its many classes with one or two rows. "
            "That head cannot review texts or notice drift: label more of those classes, or add --with-text"
        )
