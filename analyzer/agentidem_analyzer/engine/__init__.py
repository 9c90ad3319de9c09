"""Divides the work of an analysis, and moves rows between its stages. It holds no rule.

`pipeline` has the order of the stages, `mapping` and `reducing` what each does with its rows, and
`executors/` the places where they can run. `dispatch` chooses among those.
"""
