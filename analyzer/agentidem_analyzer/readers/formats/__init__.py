"""From one document to spans, with a file for each format."""
