"""`branchfit serve`, from a model to a service that runs until it is stopped."""

from contextlib import nullcontext
from pathlib import Path

from branchfit.console import log
from branchfit.errors import BranchFitError, listing
from branchfit.inference.model import Model
from branchfit.serving.http.app import create_app
from branchfit.serving.http.limits import Limits
from branchfit.serving.http.server import Listener
from branchfit.serving.http.service import Service
from branchfit.serving.http.tokens import TokenFile
from branchfit.serving.learning.store import OWNER_TOKEN, FeedbackStore


def serve(
    model: Model, host: str, port: int, token: str | None, tokens: Path | None, default: str | None, learn: Path | None
) -> None:
    if learn and learn.resolve().is_relative_to(model.folder.resolve()):
        raise BranchFitError(f"{learn} is inside the model's folder, which is never written: give --learn another")
    users = TokenFile(tokens) if tokens else None
    offer = None if users else "use these heads"
    with (
        Listener(host, port, token, offer) as listener,
        FeedbackStore.open(learn.absolute(), model.saved.fingerprint) if learn else nullcontext() as store,
    ):
        service = Service(model, Limits(), default, store)
        loaded, refused, _ = service.heads
        if not loaded:
            log.warning(f"no head is loaded yet: copy one into {model.folder / 'heads'}")
        elif default is not None and default not in loaded and default not in refused:
            raise BranchFitError(f"there is no head {default!r}: give --default-head {listing(list(loaded))}")
        greeting = [f"Serving {len(loaded):,} {'head' if len(loaded) == 1 else 'heads'} at {listener.url}"]
        if learn and not token and not users:
            actions = "teach the model's own heads" if listener.loopback else "teach"
            greeting.append(f"To {actions}, restore or delete, send the bearer token in {learn / OWNER_TOKEN}")
        listener.run(create_app(service, token, listener.loopback, users), *greeting)
