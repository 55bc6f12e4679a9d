"""Scales for FP8 caches."""
