"""The newest release as a contender: a checkout of it, at work in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.serving import ROOT

COMMIT = "73172e1"


@contextmanager
def released(model: str) -> Iterator[Callable[..., Any]]:
    """Gives a function that calls a method of `work.Work` there, by its name."""
    # One place for every run, so that its kernels are compiled once.
    checkout = Path(tempfile.gettempdir(), f"kvlens-{COMMIT}")
    checkout.mkdir(exist_ok=True)
    if not (checkout / "kvlens").exists():
        archive = subprocess.run(
            ["git", "archive", COMMIT, "kvlens"], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x"], cwd=checkout, input=archive.stdout, check=True)
    command = [sys.executable, "-P", str(Path(__file__).with_name("work.py")), model, str(checkout)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def call(*request: Any) -> Any:
            assert peer.stdin and peer.stdout
            print(json.dumps(request), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield call
