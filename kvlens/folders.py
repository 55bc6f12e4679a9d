"""Where KV Lens keeps what it can make again: compiled kernels, scales and exports."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    chosen = os.environ.get("KVLENS_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("kvlens", appauthor=False)
