"""From a table of labels to a classifier, in memory. Runs, ranks and Lightning wrap it from outside."""
