"""Stands in for the link `runtime` beside it, in a checkout that has no links, as on Windows. A wheel has a copy."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[2] / "runtime/src/branchfit_runtime")]
