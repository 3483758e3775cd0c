"""`branchfit import-fastai`."""

from typer import Typer

commands = Typer()
