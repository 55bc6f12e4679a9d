"""Keeping one broken library from taking the others down."""

import importlib
import sys


def set_aside_broken_hqq() -> None:
    """transformers imports hqq whenever it finds it, and so fails with it. Call this before it does."""
    try:
        importlib.import_module("hqq.core.quantize")
    except Exception:
        sys.modules["hqq"] = None  # type: ignore[assignment]  # Python's mark for "not installed"
