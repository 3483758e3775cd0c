"""The labelling page and its routes, which are private to it."""
