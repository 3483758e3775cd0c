"""Users' files and named sets, read into rows."""
