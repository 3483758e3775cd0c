"""The service's routes, limits and demo page."""
