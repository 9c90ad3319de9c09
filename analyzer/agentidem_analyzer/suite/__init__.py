"""Runs an agent under faults, then calls the same checks that read files."""
