"""Spans to operations: one file per instrumentation."""
