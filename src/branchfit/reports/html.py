"""The templates. Whatever they are given is escaped, unless it is `Markup`."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from branchfit.reports.overlay import inert

_TEMPLATES = Environment(
    loader=PackageLoader("branchfit.reports"),
    autoescape=True,
    finalize=lambda value: inert(value) if type(value) is str else value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: object) -> Markup:
    return Markup(_TEMPLATES.get_template(template).render(values))
