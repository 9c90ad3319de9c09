"""Tool rules: how calls of a tool that we cannot decorate become operations."""
