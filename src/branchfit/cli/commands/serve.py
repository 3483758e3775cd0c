"""`branchfit serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from branchfit.cli import options
from branchfit.extras import require

commands = Typer()


@commands.command()
def serve(
    model: options.ModelFolder,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    token: options.Token = None,
    tokens: Annotated[Path | None, Option(metavar="FILE", help="Tokens that open only some heads, in YAML.")] = None,
    default_head: Annotated[str | None, Option(metavar="NAME", help="The head for requests that name none.")] = None,
    learn: Annotated[Path | None, Option(metavar="DIR", help="Learn from POST /feedback, and keep it here.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Answer HTTP requests with all of MODEL's heads, and show a demo page."""
    require("fastapi_offline", "serve")
    require("prometheus_client", "serve")
    from branchfit.serving import launch

    opened = options.open_model(model, device, precision, threads)
    tokens, learn = (path and path.expanduser() for path in (tokens, learn))
    launch.serve(opened, host, port, options.token_of(token), tokens, default_head, learn)
