"""The templates of the reports."""

from branchfit.inference.page.html import renderer

render = renderer("branchfit.reports")
