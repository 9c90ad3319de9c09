"""The rules that users add: how they are written, what they are given, and how they are run."""
