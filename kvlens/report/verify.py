"""A verify run as Markdown, to paste into a pull request."""

import re
from collections import Counter
from collections.abc import Sequence

from kvlens.runs.verify import Check, VerifyRun

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # inside a word, _ is plain
_RESULTS = {"pass": "pass", "warn": "**warn**", "fail": "**FAIL**", "skipped": "skipped"}


def to_markdown(run: VerifyRun) -> str:
    environment = run.environment
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", run.reproducer))])
    paragraphs = [
        f"## KV cache verification: {_text(run.settings.model)}",
        f"- Unmodified transformers: {_tally(run.unmodified_transformers)}\n"
        f"- With KV Lens: {_tally(run.with_kvlens)}",
        *([] if run.status == "done" else ["The run was cut short, so some checks are missing."]),
        *map(_text, run.notes),
        "### Unmodified transformers",
        "Its own `QuantizedCache` and `DynamicCache`, in a process that never imports kvlens.",
        _table(run.unmodified_transformers),
        "### With KV Lens",
        "The caches of `kvlens.make_cache`. The exit status follows this part.",
        _table(run.with_kvlens),
        "### Versions",
        _text(f"{versions}. {environment.hardware} ({environment.device}), {environment.dtype}."),
        "### Reproducer",
        "Without kvlens, this prints each KL of the first part, or raises if a cache cannot run.",
        f"{fence}python\n{run.reproducer}{fence}",
    ]
    return "\n\n".join(paragraphs)


def _tally(checks: Sequence[Check]) -> str:
    counts = Counter(check.result for check in checks)
    return ", ".join(f"{counts[result]} {result}" for result in ("pass", "warn", "fail", "skipped"))


def _table(checks: Sequence[Check]) -> str:
    rows = [
        (_text(check.cache or "(the model)"), _text(check.name), _RESULTS[check.result], _text(check.detail))
        for check in checks
    ]
    header = [("cache", "check", "result", "measured"), ("---",) * 4]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (*header, *rows))


def _text(text: str) -> str:
    """One line that Markdown shows as it is."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
