"""From a file to single documents: compression, the framings in `registry`, and splits."""
