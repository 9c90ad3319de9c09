"""A file for each family of findings. The entry points in `checks` call these."""
