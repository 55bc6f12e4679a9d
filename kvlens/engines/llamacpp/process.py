"""Our side of the process that holds llama.cpp. If that one dies, the next request starts another."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from kvlens.errors import InputError
from kvlens.runs import Progress, Watch

_WORKER = Path(__file__).with_name("worker.py")
_WATCH_SECONDS = 0.1


class LlamaCppError(InputError):
    """llama.cpp refused something, or died of it."""


class Process:
    def __init__(self, path: Path, may_use_gpu: bool, repacks: bool = True) -> None:
        self._model, self.repacks = (str(path), may_use_gpu, repacks), repacks
        self._child: _Child | None = None
        self._lock = threading.Lock()
        self._unused: list[int] = []  # contexts to close
        self.build: dict[str, Any] = {}  # what llama.cpp says of itself, once it has started

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of `worker.Llama`."""
        with self._lock:
            if self._child is None or not self._child.is_alive():
                child = _Child()
                self.build = child.exchange("load", *self._model)
                self._child = child
            self._close_unused()
            return self._child.exchange(method, *arguments)

    def ask_watching(self, watch: Watch, progress: Progress, method: str, *arguments: Any) -> Any:
        """For what takes long: this thread waits where Stop can reach it."""
        answer: Future[Any] = Future()

        def ask() -> None:
            try:
                answer.set_result(self.ask(method, *arguments))
            except Exception as error:
                answer.set_exception(error)

        watch(progress)
        threading.Thread(target=ask, daemon=True).start()
        while wait([answer], _WATCH_SECONDS).not_done:
            watch(progress)
        return answer.result()

    def close(self, context: int) -> None:
        """The garbage collector may call this at any moment, so it never waits for a request to end."""
        self._unused.append(context)
        if self._lock.acquire(blocking=False):
            try:
                with suppress(LlamaCppError):
                    self._close_unused()
            finally:
                self._lock.release()

    def _close_unused(self) -> None:
        if self._unused and self._child is not None and self._child.is_alive():
            self._child.exchange("close", [self._unused.pop() for _ in range(len(self._unused))])


class _Child:
    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # or it would call a debugger
        )
        self._end = weakref.finalize(self, _end, self.process, self._output)

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def exchange(self, method: str, *arguments: Any) -> Any:
        try:
            pickle.dump((method, arguments), self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            reason = self._last_words()
            self._end()
            raise LlamaCppError(f"llama.cpp stopped: {reason}") from error
        except BaseException:  # its reply would be taken for that to the next request
            self._end()
            raise
        if isinstance(reply, Exception):
            raise LlamaCppError(f"llama.cpp says: {str(reply)[:300]}")
        return reply

    def _last_words(self) -> str:
        status = self.process.wait()
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        # An assertion begins with the path of its source file on the machine that built it.
        return lines[-1].split(": ", 1)[-1][:300] if lines else f"exit status {status}, perhaps out of memory"


def _end(process: Any, output: IO[bytes]) -> None:
    process.kill()
    process.wait()
    for file in (process.stdin, process.stdout, output):
        with suppress(OSError):
            file.close()
