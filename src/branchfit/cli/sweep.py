"""`branchfit sweep`."""

from typer import Typer

commands = Typer()
