"""Tasks, by kind."""

from branchfit.tasks.single_label import SingleLabel

TaskSpec = SingleLabel
