"""One package for each kind of run. Its generator yields snapshots of the run, and starts no threads.

A package's `__init__`, `command` and `report` load no torch, so that `kvlens --help` is quick.
"""
