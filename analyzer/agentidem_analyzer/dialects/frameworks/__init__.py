"""A module for each instrumentation's tool spans.

Each has `read`, which gives what a span says of a tool call, or None if it is not one of its own;
and `SETTING`, which completes "To record the arguments, ...".
"""
