"""The app in a process of its own."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
PATIENCE = 240  # seconds; a first run downloads the model and compiles the kernels


@contextmanager
def serving(
    folder: str | Path,
    arguments: Sequence[str | Path] = (ROOT / "app.py",),
    python: str | Path = sys.executable,
    **environment: str,
) -> Iterator[str]:
    """Runs Python with `arguments` in `folder`, and gives the page's address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"GRADIO_SERVER_PORT": str(port), "GRADIO_TEMP_DIR": str(folder), "KVLENS_WARM_UP": "0"}
    log = Path(folder, "log.txt")
    with log.open("w") as output:
        server = subprocess.Popen(
            [python, "-u", *arguments],
            cwd=folder,
            env=os.environ | settings | environment,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while f":{port}" not in log.read_text(errors="replace"):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/"
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(server.pid).children(recursive=True):
                child.kill()
        server.kill()
        server.wait()
