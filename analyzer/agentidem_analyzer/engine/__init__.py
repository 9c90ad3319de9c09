"""Map and reduce over the input, in one process or many.

    map          splits -> rows, partitioned for the two stages that follow
    invocations  by invocation: is it whole? It passes on what needed its seal.
    writes       by logical write, by key and by history: the findings and the invariants

Whatever is no larger than the findings travels beside the rows as a `Summary`.
"""
