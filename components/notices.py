"""The line that says what is happening, or what went wrong. Gradio's toasts would render HTML."""

from html import escape

from kvlens.runs import Progress


def progress(event: Progress) -> str:
    share = min(max(event.fraction or 0.0, 0.0), 1.0)
    figure = "" if event.fraction is None else f"{share:.0%}"
    return (
        f'<div class="notice busy" role="status"><span>{escape(event.stage)}…</span><span>{figure}</span>'
        f'<div class="meter"><i style="width:{share:.0%}"></i></div></div>'
    )


def note(text: str) -> str:
    return f'<div class="notice" role="status">{escape(text)}</div>'


def error(text: str) -> str:
    return f'<div class="notice error" role="alert">{escape(text)}</div>'
