"""The socket, and uvicorn on it."""

import gc
import ipaddress
import re
import signal
import socket
from contextlib import AbstractContextManager

import uvicorn
from fastapi import FastAPI

from branchfit.console import log
from branchfit.errors import BranchFitError

KEEP_ALIVE_SECONDS = 75
"""Over the 60 s of most load balancers, which would otherwise reuse a connection just as it closes, and answer 502."""


class Listener(AbstractContextManager["Listener"]):
    """It takes its port at once, so that one in use is named before any slow work."""

    def __init__(self, host: str, port: int, token: str | None, offer: str | None) -> None:
        """`offer` is what a visitor can do, for the warning about a server that is open to all. None if it is not."""
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise BranchFitError(
                "the token is empty, or has spaces or non-ASCII characters: give one that fits a header"
            )
        self._socket = listen(host, port)
        address, port = self._socket.getsockname()[:2]
        self.loopback = ipaddress.ip_address(address).is_loopback
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        if not self.loopback and not token and offer:
            log.warning(f"anyone who can reach {host} can {offer}: set BRANCHFIT_TOKEN to require a token")

    def __exit__(self, *error: object) -> None:
        self._socket.close()

    def run(self, app: FastAPI, *greeting: str) -> None:
        """Until SIGINT or SIGTERM, and then until the requests under way are answered."""
        server = server_for(app)
        # Thousands of heads or texts are a million objects, and each full collection would pause all requests.
        gc.freeze()
        # uvicorn raises the signal again after its shutdown, which would turn a clean stop into a failure.
        signal.signal(signal.SIGTERM, server.handle_exit)
        for line in greeting:
            log.info(line)
        server.run([self._socket])


def server_for(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="on", ws="none", timeout_keep_alive=KEEP_ALIVE_SECONDS
    )
    return uvicorn.Server(config)


def listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 where a name has both, as `localhost` does.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = str(error).partition(" (while")[0]
        raise BranchFitError(f"cannot listen on {host!r}, port {port} ({reason}): change --host or --port") from None
    # asyncio sets this only on sockets of its own making. Without it each response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
