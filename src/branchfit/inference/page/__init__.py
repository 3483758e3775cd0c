"""An explanation for a reader: as HTML, or in the terminal."""
