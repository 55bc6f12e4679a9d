"""Measurements behind the figures in docs/. Run each from the repository's root: python -m benchmarks.NAME"""

import kvlens  # noqa: F401  (before torch, so that its thread setting holds as it does in the app)
