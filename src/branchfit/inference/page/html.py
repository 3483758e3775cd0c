"""The templates. Whatever they are given is escaped, unless it is `Markup`."""

from collections.abc import Callable

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from branchfit.inference.page.overlay import inert


def renderer(*packages: str) -> Callable[..., Markup]:
    """`render(template, **values)` for the templates of these packages, which may extend this one's."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (*packages, "branchfit.inference.page")]),
        autoescape=True,
        finalize=lambda value: inert(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return lambda template, **values: Markup(templates.get_template(template).render(values))


render = renderer()
