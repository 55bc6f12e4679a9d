"""Controls that several views have. What they hand back is checked on the server."""

import gradio as gr

from kvlens.caches import BACKENDS
from kvlens.engines import memory_need
from kvlens.errors import InputError
from kvlens.units import GIB, MIB, format_bytes

from .view import View


def model_menu(view: View, label: str = "Model") -> None:
    """The field `model`."""
    services = view.services
    choices = [
        (f"{model.name} · needs {format_bytes(memory_need(model.parameters))}", model.id)
        for model in services.models
    ]
    menu = gr.Dropdown(
        choices,
        value=services.models[0].id,
        label=label,
        info="Or type a Hub id or a folder." if services.local else None,
        allow_custom_value=services.local,
    )
    view.form.add("model", menu, read=services.allowed_model)


def usual_specs() -> list[str]:
    return [
        f"{name}:{bits}" if len(backend.widths) > 1 else name
        for name, backend in BACKENDS.items()
        for bits in sorted(backend.widths, reverse=True)
    ]


def cache_menu(view: View, label: str, first: list[str], public_most: int, if_empty: str = "") -> None:
    """The field `caches`: any number of specs. It may be left empty if `if_empty` says what that means."""

    def read(specs: list[str]) -> list[str]:
        if not specs and not if_empty:
            raise InputError("No cache is chosen. Choose at least one.")
        view.services.check_limit("caches at once", len(specs), public_most)
        return [view.services.allowed_spec(spec) for spec in specs]

    info = if_empty or "Or type a spec, such as packed:k4v2."
    menu = gr.Dropdown(
        usual_specs(), value=first, label=label, multiselect=True, allow_custom_value=True, info=info
    )
    view.form.add("caches", menu, read=read)


def exact_size(count: int) -> str:
    """A size as `parse_size` reads it back, to the byte."""
    if count % GIB == 0:
        return f"{count // GIB}GiB"
    size, unit = (MIB, "MiB") if count % MIB == 0 else (10**6, "MB")
    return f"{count / size:.6f}".rstrip("0").rstrip(".") + unit
