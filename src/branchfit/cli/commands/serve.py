"""`branchfit serve`."""

import os
from typing import Annotated

from typer import Option, Typer

from branchfit.cli import options
from branchfit.extras import require

commands = Typer()


@commands.command()
def serve(
    model: options.ModelFolder,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    token: Annotated[str | None, Option(help="Require this bearer token; BRANCHFIT_TOKEN by default.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Answer HTTP requests with all of MODEL's heads, and show a demo page."""
    for library in ("fastapi", "fastapi_offline", "uvicorn"):
        require(library, "serve")
    from branchfit.serving.http import server

    # Typer would take an empty variable for none, and so leave open a service that was meant to be closed.
    token = os.environ.get("BRANCHFIT_TOKEN") if token is None else token
    server.serve(options.open_model(model, device, precision, threads), host, port, token)
