"""Records to findings. Everything here is pure: no I/O, no printing.

There are three entry points, by how much of the input a check has to see at once:

    write.py       all the records of one identity, one key or one loosely equal identity
    invocation.py  one invocation and its seal
    whole.py       the totals over the whole input

`grouping`, `effects` and `probes` count how often a write took effect. `anomalies/` has a file for
each family of findings, and `findings` makes them.
"""
