"""Write the manual's two reference pages from the code: python docs/reference.py"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

import branchfit
from branchfit.cli.app import app
from branchfit.inference.explanation import Passage, Token

NOTICE = "<!-- Written by docs/reference.py. Change the code, and run that again. -->"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|").replace("<", "&lt;")


def _choices(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for part in get_args(hint) for choice in _choices(part)]


def _parameter(parameter: Any, hint: Any) -> str:
    is_option = parameter.param_type_name == "option"
    names = [*parameter.opts, *parameter.secondary_opts] if is_option else [parameter.metavar or parameter.name.upper()]
    default = parameter.default
    shown = "" if default is None or isinstance(default, bool) else f"`{default}`"
    meaning = parameter.help or ""
    if choices := _choices(hint):
        meaning += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
    return f"| `{'`, `'.join(names)}` | {'required' if parameter.required else shown} | {_cell(meaning)} |"


def _commands(group: Any, prefix: str) -> Iterator[str]:
    for name, command in group.commands.items():
        yield f"## {prefix} {name}"
        yield inspect.cleandoc(command.help)
        hints = get_type_hints(command.callback) if command.params else {}
        if rows := [_parameter(own, hints[own.name]) for own in command.params if not own.hidden]:
            yield "\n".join(["| argument | default | meaning |", "|---|---|---|", *rows])
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix} {name}")


def commands_page() -> str:
    opening = "`branchfit COMMAND --help` prints the same. The `KEY=VALUE` words are listed in [Settings](settings.md)."
    return "\n\n".join([NOTICE, "# The commands", opening, *_commands(get_command(app), "branchfit")]) + "\n"


def _call(name: str, function: Any) -> str:
    """The signature without its types, whose printed form differs between releases of Python and NumPy."""
    given = [own for own in inspect.signature(function).parameters.values() if own.name != "self"]
    return name + str(inspect.Signature([own.replace(annotation=own.empty) for own in given]))


def _block(call: str) -> str:
    return f"```python\n{textwrap.fill(call, 110, subsequent_indent='    ')}\n```"


def _fields(kind: type) -> Iterator[str]:
    source = "".join(inspect.getsource(base) for base in kind.__mro__[:-1])
    for field in dataclasses.fields(kind):
        found = re.search(rf'^    {field.name}: (.+?)(?: = .*)?\n(?:    """(.*)""")?', source, re.MULTILINE)
        yield f"- `{field.name}: {found[1]}`" + (f". {found[2]}" if found[2] else "")


def _class(kind: type) -> Iterator[str]:
    if kind is branchfit.BranchFitClassifier:
        yield _block(_call(kind.__name__, kind.__init__))
    if not kind.__doc__.startswith(f"{kind.__name__}("):
        yield inspect.getdoc(kind)
    lines = list(_fields(kind)) if dataclasses.is_dataclass(kind) else []
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("branchfit")]
    for name, member in {name: member for base in ours for name, member in vars(base).items()}.items():
        is_property = isinstance(member, property | cached_property)
        if not name.startswith("_") and (is_property or inspect.isfunction(member)):
            text = " ".join((member.__doc__ or "").split())
            lines.append(f"- `{name if is_property else _call(name, member)}`{text and '. '}{text}")
    if lines:
        yield "\n".join(lines)


def python_page() -> str:
    blocks = [NOTICE, "# The Python interface", "These names of `branchfit` are public. Every submodule is private."]
    public = [getattr(branchfit, name) for name in branchfit.__all__]
    for function in filter(inspect.isfunction, public):
        name = function.__name__
        blocks += [f"## {name}", _block(_call(f"branchfit.{name}", function)), inspect.getdoc(function)]
    for kind in filter(inspect.isclass, public):
        blocks += [f"## {kind.__name__}", *_class(kind)]
    blocks += ["## The tokens of an explanation", *_class(Token)]
    blocks += ["## Its words and sentences", *_class(Passage)]
    return "\n\n".join(blocks) + "\n"


PAGES = {"commands.md": commands_page, "python.md": python_page}

if __name__ == "__main__":
    for file_name, page in PAGES.items():
        Path(__file__).with_name(file_name).write_text(page(), encoding="utf-8")
