"""Experiments: plain generators that yield snapshots of a run. They start no threads."""
