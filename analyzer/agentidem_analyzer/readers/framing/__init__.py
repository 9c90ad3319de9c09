"""From a stream of bytes to single documents: compression, frames, lines and splits."""
