"""From bytes to spans. A format is recognised by its content, never by a file's name.

`sources` turns what the user named into files. `framing` unpacks a file and finds the documents in
it. `formats` turns one document into spans. Whatever cannot be read is a *problem*: reading goes
on after it, and `problems.summarize` lists them all, because each may have hidden a write.
"""
