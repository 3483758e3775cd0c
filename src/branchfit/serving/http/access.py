"""Who may ask. These checks run before a request's body is read."""

import hmac
import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

_LOCAL_HOST = re.compile(r"(([\w-]+\.)*localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)


def bearer_check(token: str) -> Callable[..., Awaitable[None]]:
    async def check(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not given or not hmac.compare_digest(given.credentials.encode(), token.encode()):
            detail = "the token is missing or wrong: send the header Authorization: Bearer TOKEN"
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    return check


def is_local(request: Request) -> bool:
    return bool(_LOCAL_HOST.fullmatch(request.headers.get("host", "localhost")))


async def local_check(request: Request) -> None:
    """Any site can point a name of its own at 127.0.0.1, and then read this service through a visitor's browser."""
    if not is_local(request):
        raise HTTPException(403, "the Host header is not localhost or an address: to use a name, serve with a token")


def access_checks(token: str | None, loopback: bool) -> list[Any]:
    """A router's dependencies."""
    return [Depends(bearer_check(token))] if token else [Depends(local_check)] if loopback else []
