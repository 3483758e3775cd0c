"""A page as one response, whose policy lets the browser run its one script and reach no other site."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from importlib.resources import files
from string import Template

from fastapi.responses import HTMLResponse


def sealed_page(
    package: str, html: str, styles: Sequence[str], scripts: Sequence[str], style: str = "", script: str = ""
) -> Callable[[], HTMLResponse]:
    """A route, from a package's files. `style` and `script` come before theirs."""

    def read(name: str) -> str:
        return (files(package) / name).read_text("utf-8")

    style, script = "\n".join([style, *map(read, styles)]), "\n".join([script, *map(read, scripts)])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'"
    )
    page = Template(read(html)).substitute(style=style, script=script)
    return lambda: HTMLResponse(page, headers={"Content-Security-Policy": policy})
