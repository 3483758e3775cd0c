"""Overrides written for release 0.1 mean what they meant."""

import json
from pathlib import Path

import pytest

from branchfit.run.identity import dotted
from branchfit.settings.compose import compose_settings

RECORDED = json.loads((Path(__file__).resolve().parent / "release-0.1/settings.json").read_bytes())
CASES = RECORDED["cases"]


@pytest.fixture(autouse=True)
def no_cache_variable(monkeypatch):
    """It would become the value of `cache`."""
    monkeypatch.delenv("BRANCHFIT_CACHE", raising=False)


def recorded(overrides, part):
    """Each case is stored as its differences from the default."""
    own = CASES[overrides][part]
    return {key: value for key, value in RECORDED["default"][part].items() if key not in own["unset"]} | own["set"]


def narrowed(found, wanted):
    """`found` without the keys that a later release added."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return {key: narrowed(found[key], value) for key, value in wanted.items() if key in found}
    if isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        return list(map(narrowed, found, wanted))
    return found


def assert_as_recorded(settings, overrides):
    wanted = recorded(overrides, "settings")
    # Up to ten classes, the sizes that now follow their number are the release's.
    head = settings.head.sized(10, width=0)
    schedule = settings.schedule.model_copy(update={"min_steps": settings.schedule.least_steps(10, head)})
    sized = settings.model_copy(update={"head": head, "schedule": schedule})
    assert narrowed(dotted(sized.model_dump(mode="json")), wanted) == wanted


@pytest.mark.parametrize("overrides", CASES, ids=lambda overrides: overrides or "default")
def test_overrides_give_the_same_settings(overrides):
    assert_as_recorded(compose_settings(overrides.split()), overrides)


@pytest.mark.parametrize(
    "overrides", [name for name, case in CASES.items() if "keys" in case], ids=lambda overrides: overrides or "default"
)
def test_every_key_of_an_option_can_still_be_overridden(overrides):
    # Each is set to the value that it has. `stage` is a key too, but an override of it picks from the group.
    again = [f"{key}={value}" for key, value in recorded(overrides, "keys").items() if key != "stage"]
    assert_as_recorded(compose_settings([*overrides.split(), *again]), overrides)
