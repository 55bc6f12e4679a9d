"""Divergence, scoring, timing, sizes and statistics, shared by the kinds of run."""
