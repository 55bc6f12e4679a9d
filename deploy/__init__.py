"""Putting KV Lens where others can reach it."""
