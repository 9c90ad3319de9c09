"""From one document to spans: a file for each format, all listed in `registry`."""
