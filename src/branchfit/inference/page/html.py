"""The templates of explanations and reports. Whatever they are given is escaped, unless it is `Markup`."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from branchfit.inference.page import colours
from branchfit.inference.page.overlay import inert

_TEMPLATES = Environment(
    loader=ChoiceLoader([PackageLoader("branchfit", f"{part}/templates") for part in ("inference/page", "reports")]),
    autoescape=True,
    finalize=lambda value: inert(value) if type(value) is str else value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: object) -> Markup:
    return Markup(_TEMPLATES.get_template(template).render(values, colours=colours))
