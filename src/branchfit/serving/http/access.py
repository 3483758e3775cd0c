"""Who may ask. These checks run before a request's body is read."""

import hmac
import re
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from branchfit.serving.tokens import ALL_RIGHTS, ANONYMOUS, Rights, TokenFile

RightsCheck = Callable[..., Awaitable[Rights]]
_LOCAL_HOST = re.compile(r"(([\w-]+\.)*localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def rights_check(
    token: str | None, users: TokenFile | None, loopback: bool, owner_token: str | None = None
) -> RightsCheck:
    """A dependency that refuses a client, or gives its rights.

    `token` opens everything. So does `owner_token`, which is for a service that also answers clients with no token.
    """

    async def by_token(given: _Bearer) -> Rights:
        if _is_token(given, token):
            return ALL_RIGHTS
        if given and users and (rights := users.rights(given.credentials)):
            return rights
        detail = "the token is missing or wrong: send the header Authorization: Bearer TOKEN"
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    async def by_host(request: Request) -> Rights:
        # Any site can point a name of its own at 127.0.0.1, and then read this service through a visitor's browser.
        if loopback and not is_local(request):
            raise HTTPException(
                403, "the Host header is not localhost or an address: to use a name, serve with a token"
            )
        return ANONYMOUS

    async def by_owner_token_or_host(request: Request, given: _Bearer) -> Rights:
        return ALL_RIGHTS if _is_token(given, owner_token) else await by_host(request)

    if token or users:
        return by_token
    return by_owner_token_or_host if owner_token else by_host


def _is_token(given: HTTPAuthorizationCredentials | None, token: str | None) -> bool:
    return bool(given and token and hmac.compare_digest(given.credentials.encode(), token.encode()))


def is_local(request: Request) -> bool:
    return bool(_LOCAL_HOST.fullmatch(request.headers.get("host", "localhost")))


async def same_site_check(request: Request) -> None:
    """Any site can make a visitor's browser post here. It cannot read the answer, but feedback needs none."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        foreign = site not in ("same-origin", "none")
    else:
        foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    # A page can have a token sent only if it knows it.
    if foreign and not headers.get("authorization", "").lower().startswith("bearer "):
        raise HTTPException(403, "another site's page may not teach this service: send the request from a server")
