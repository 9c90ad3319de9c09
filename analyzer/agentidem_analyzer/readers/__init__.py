"""Bytes to spans: one file per format, chosen by content and never by file name."""
