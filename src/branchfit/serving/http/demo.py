"""The demo page: one response, whose policy lets the browser run its one script and reach no other site."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from string import Template

from fastapi.responses import HTMLResponse

from branchfit.inference.page.widget import SCRIPT, STYLE


def demo_page() -> HTMLResponse:
    html, policy = _page()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


@cache
def _page() -> tuple[str, str]:
    html, style, script = (
        (files("branchfit.serving.http") / "page" / f"demo.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    script = f"{SCRIPT}\n{script}"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'"
    )
    return Template(html).substitute(style=f"{STYLE}\n{style}", script=script), policy
