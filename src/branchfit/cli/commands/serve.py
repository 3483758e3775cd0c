"""`branchfit serve`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from branchfit.cli import options
from branchfit.console import log
from branchfit.errors import BranchFitError, listing
from branchfit.extras import require


def serve(
    model: options.ModelFolder,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    token: options.Token = None,
    tokens: Annotated[Path | None, Option(metavar="FILE", help="Tokens that open only some heads, in YAML.")] = None,
    default_head: Annotated[str | None, Option(metavar="NAME", help="The head for requests that name none.")] = None,
    learn: Annotated[Path | None, Option(metavar="DIR", help="Learn from POST /feedback, and keep it here.")] = None,
    machine: options.Machine = options.GROUP,
) -> None:
    """Answer HTTP requests with all of MODEL's heads, and show a demo page."""
    require("fastapi_offline", "serve")
    require("prometheus_client", "serve")
    from branchfit.serving.http.app import create_app
    from branchfit.serving.http.limits import Limits
    from branchfit.serving.http.server import Listener
    from branchfit.serving.http.service import Service
    from branchfit.serving.learning.store import OWNER_TOKEN, FeedbackStore
    from branchfit.serving.tokens import TokenFile

    opened = machine.open(model)
    tokens, learn = (path and path.expanduser() for path in (tokens, learn))
    token = options.token_of(token)
    if learn and learn.resolve().is_relative_to(opened.folder.resolve()):
        raise BranchFitError(f"{learn} is inside the model's folder, which is never written: give --learn another")
    users = TokenFile(tokens) if tokens else None
    offer = None if users else "use these heads"
    with (
        Listener(host, port, token, offer) as listener,
        FeedbackStore.open(learn.absolute(), opened.saved.fingerprint) if learn else nullcontext() as store,
    ):
        service = Service(opened, Limits(), default_head, store)
        loaded, refused, _ = service.heads
        if not loaded:
            log.warning(f"no head is loaded yet: copy one into {opened.folder / 'heads'}")
        elif default_head is not None and default_head not in loaded and default_head not in refused:
            raise BranchFitError(f"there is no head {default_head!r}: give --default-head {listing(list(loaded))}")
        greeting = [f"Serving {len(loaded):,} {'head' if len(loaded) == 1 else 'heads'} at {listener.url}"]
        if learn and not token and not users:
            actions = "teach the model's own heads" if listener.loopback else "teach"
            greeting.append(f"To {actions}, restore or delete, send the bearer token in {learn / OWNER_TOKEN}")
        listener.run(create_app(service, token, listener.loopback, users), *greeting)
