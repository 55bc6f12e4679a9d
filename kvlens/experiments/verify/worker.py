"""The checks on transformers' own caches. Runs only in the process that `stock` starts."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor

from .checks import Checks
from .subject import Agenda, Subject


def work(model: Any, make_cache: Callable[[dict[str, Any]], Any], folder: Path) -> None:
    """Reads job.json, and adds a line to results.jsonl at each stage and check, so that a hang loses none."""
    fields, settings, parent = json.loads((folder / "job.json").read_text())
    tokens, reference, subjects, fallbacks, window = fields
    subjects, fallbacks = ([Subject(*each) for each in group] for group in (subjects, fallbacks))
    agenda = Agenda(tokens, Subject(*reference), subjects, fallbacks, window)
    checks = Checks(model, agenda, lambda cache: make_cache(settings[cache]), _layer_bytes)
    with (folder / "results.jsonl").open("a") as results:

        def write(line: Any) -> None:
            if not psutil.pid_exists(parent):
                sys.exit("nobody is waiting for the results")
            if "kvlens" in sys.modules:
                raise RuntimeError("something imported kvlens, so this transformers is not unmodified")
            print(json.dumps(line), file=results, flush=True)

        for row in checks.run(write):
            write(row)


def _layer_bytes(layers: list[Any]) -> int:
    """As `kvlens.cache_bytes` counts, which cannot be imported here."""
    storages = (tensor.untyped_storage() for tensor in _tensors([vars(layer) for layer in layers]))
    return sum({(storage.device, storage.data_ptr()): storage.nbytes() for storage in storages}.values())


def _tensors(holder: Any) -> Iterator[Tensor]:
    if hasattr(holder, "__tensor_flatten__"):
        yield from _tensors([getattr(holder, name) for name in holder.__tensor_flatten__()[0]])
    elif isinstance(holder, Tensor):
        yield holder
    elif isinstance(holder, dict | list | tuple):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensors(item)
