"""Runners. Each makes one run of an agent as a `RunPlan` says, and returns a `RunRecord`."""
