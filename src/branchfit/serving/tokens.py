"""Tokens that open only some heads, from a file that may change while the service runs."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, ClassVar

import yaml
from pydantic import BeforeValidator, PositiveInt, ValidationError, field_validator

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.spec import Spec, listed


def _names(value: object) -> object:
    if isinstance(value, str) and "," in value:
        raise ValueError("put a list in brackets")
    return listed(value) if value else ()


_Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
_FORM = "write a line such as anna: {token: …, heads: [anna], shared: [label]} for each user"
_SHORTEST_TOKEN = 16


class Rights(Spec):
    """A name that ends in * stands for all that begin so."""

    has_token: ClassVar[bool] = True
    user: str = ""
    """Empty for a client that no token limits."""
    heads: _Names = ()
    """The user's own, to use, teach, restore, delete and watch."""
    shared: _Names = ()
    """To use, and to start an own head from."""
    max_heads: PositiveInt | None = None
    """How many own heads may have feedback, if not as many as the service allows a user."""

    def owns(self, name: str) -> bool:
        return _matches(name, self.heads)

    def may_use(self, name: str) -> bool:
        return self.owns(name) or _matches(name, self.shared)


class _Anonymous(Rights):
    has_token = False


ALL_RIGHTS = Rights(heads=("*",))
ANONYMOUS = _Anonymous(heads=("*",))
"""Of every client of a service that asks for no token. They may use all heads, and change few."""


class _Entry(Rights):
    token: str

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, token: str) -> str:
        if len(token) < _SHORTEST_TOKEN or not re.fullmatch(r"[!-~]+", token):
            raise ValueError(f"must be {_SHORTEST_TOKEN} or more ASCII characters, with no spaces")
        return token


class _RepeatError(Exception):
    pass


class _Loader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """It keeps `007` and `no` as they are written. PyYAML would keep only the last of two users with one name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> object:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise _RepeatError(key.start_mark.line + 1)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class TokenFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp, self._rights = self._stamped(), _read(path)

    def rights(self, token: str) -> Rights | None:
        if self._stamp != (stamp := self._stamped()):
            self._stamp = stamp
            try:
                self._rights = _read(self._path)
            except BranchFitError as error:
                log.warning(f"kept the tokens as they were: {error}")
        return self._rights.get(_hashed(token))

    def _stamped(self) -> tuple[int, ...]:
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read(path: Path) -> dict[bytes, Rights]:
    """No message quotes a value from the file, since it could be a token."""
    try:
        users = yaml.load(path.read_bytes(), _Loader) or {}
    except OSError as error:
        raise BranchFitError(f"cannot read {path} ({error.strerror}): check --tokens") from None
    except yaml.reader.ReaderError:
        raise BranchFitError(f"{path} is not plain UTF-8 text: save it as UTF-8") from None
    except _RepeatError as error:
        raise BranchFitError(f"{path}: line {error.args[0]} repeats a user or a key: write each once") from None
    except yaml.YAMLError as error:
        place = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise BranchFitError(
            f"{path} is not valid YAML{place}: {_FORM}, with plain spaces and no tabs, "
            "and quote a name that starts with *"
        ) from None
    if not isinstance(users, dict) or not all(user and isinstance(entry, dict) for user, entry in users.items()):
        raise BranchFitError(f"{path} does not list users: {_FORM}")
    if not users:
        log.warning(f"{path} lists no users, so no user's token opens anything: {_FORM}")
    found: dict[bytes, Rights] = {}
    for user, written in users.items():
        try:
            entry = _Entry.model_validate(written | {"user": user})
        except ValidationError as error:
            problem = error.errors()[0]
            unknown = problem["type"] == "extra_forbidden"
            cause = "an unknown key" if unknown else f"a fault in {problem['loc'][0]} ({problem['msg']})"
            raise BranchFitError(
                f"{path}: the user {user!r} has {cause.replace('Value error, ', '')}: {_FORM}"
            ) from None
        rights = Rights(user=user, heads=entry.heads, shared=entry.shared, max_heads=entry.max_heads)
        if (first := found.setdefault(_hashed(entry.token), rights)) is not rights:
            raise BranchFitError(f"{path}: {first.user!r} and {user!r} have the same token: give each their own")
    return found


def _hashed(token: str) -> bytes:
    """The time that a look-up takes then says nothing about any token."""
    return hashlib.sha256(token.encode()).digest()


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(name.startswith(own[:-1]) if own.endswith("*") else name == own for own in patterns)
