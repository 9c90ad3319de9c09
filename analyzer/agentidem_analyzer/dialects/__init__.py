"""Spans to records. A dialect is the way in which one instrumentation describes a call.

`contract` reads our own spans, `tools` reads those of the other dialects, and `folding` makes one
record of a call that several of them saw.
"""
