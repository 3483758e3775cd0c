"""From overrides to validated settings. No `DictConfig` goes further than this module."""

import difflib
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from branchfit.errors import BranchFitError
from branchfit.files import shipped
from branchfit.settings.defaults import register_defaults
from branchfit.settings.overrides import quote_overrides
from branchfit.settings.refusals import checked_settings
from branchfit.settings.run import Settings

register_defaults()
_COMPOSING = threading.Lock()


def compose_settings(overrides: Sequence[str]) -> Settings:
    with named_mistakes(), _own_hydra(), initialize_config_dir(str(shipped("conf")), version_base="1.3"):
        return validated(compose("config", quote_overrides(overrides)))


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra keeps its state in singletons, and the caller may be a Hydra app itself."""
    own: tuple[type, ...] = (GlobalHydra, JobRuntime, VersionBase)
    with _COMPOSING:
        theirs = {kind: Singleton._instances.pop(kind) for kind in own if kind in Singleton._instances}
        try:
            yield
        finally:
            for kind in own:
                Singleton._instances.pop(kind, None)
            Singleton._instances.update(theirs)


def validated(config: DictConfig) -> Settings:
    return checked_settings(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


@contextmanager
def named_mistakes() -> Iterator[None]:
    """Turn Hydra's paragraphs into one line each."""
    try:
        yield
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        choices = ", ".join(error.options or [])
        raise BranchFitError(f"{group}={option} is unknown: choose one of {choices}") from None
    except OverrideParseException as error:
        raise BranchFitError(f"cannot read {error.override!r}: write each setting as key=value") from None
    except OmegaConfBaseException as error:
        raise BranchFitError(f"{error.full_key} needs a value: {str(error).splitlines()[0]}") from None
    except HydraException as error:
        if unknown := re.match(r"Could not override '([^']+)'", str(error)):
            raise BranchFitError(_unknown_key(unknown[1])) from None
        raise BranchFitError(" ".join(str(error).split())) from None


def _unknown_key(key: str) -> str:
    close = difflib.get_close_matches(key, sorted(_known_keys() - {key}), n=1, cutoff=0.75)
    fix = f"did you mean {close[0]}?" if close else "add --cfg job to see those that there are"
    return f"{key} is not a setting of this run: {fix}"


def _known_keys() -> set[str]:
    keys = set()
    for name, field in Settings.model_fields.items():
        keys |= {name, *(f"{name}.{inner}" for inner in getattr(field.annotation, "model_fields", ()))}
    return keys
