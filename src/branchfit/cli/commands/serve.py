"""`branchfit serve`."""

from typer import Typer

from branchfit.cli import options
from branchfit.extras import require

commands = Typer()


@commands.command()
def serve(
    model: options.ModelFolder,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    token: options.Token = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Answer HTTP requests with all of MODEL's heads, and show a demo page."""
    require("fastapi_offline", "serve")
    from branchfit.serving.http import server

    server.serve(options.open_model(model, device, precision, threads), host, port, options.token_of(token))
