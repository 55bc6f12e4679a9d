"""Menus that several views have. What they hand back is checked on the server."""

import gradio as gr

from kvlens.caches import BACKENDS
from kvlens.engines import memory_need
from kvlens.units import format_bytes

from .services import Services
from .values import Values


class ModelMenu:
    def __init__(self, services: Services, label: str = "Model") -> None:
        self._services = services
        self._ids = {
            f"{model.name} · needs {format_bytes(memory_need(model.parameters))}": model.id
            for model in services.models
        }
        self.control = gr.Dropdown(
            list(self._ids.items()),
            value=next(iter(self._ids.values())),
            label=label,
            info="Or type a Hub id or a folder." if services.local else None,
            allow_custom_value=services.local,
        )

    def chosen(self, values: Values) -> str:
        typed = values[self.control]  # a menu that takes free text may hand back a choice's label
        return self._services.allowed_model(self._ids.get(typed, typed))


def usual_specs() -> list[str]:
    return [
        f"{name}:{bits}" if len(backend.widths) > 1 else name
        for name, backend in BACKENDS.items()
        for bits in sorted(backend.widths, reverse=True)
    ]


def cache_menu(
    label: str, value: list[str], info: str = "Or type a spec, such as packed:k4v2."
) -> gr.Dropdown:
    """Any number of specs. Pass each through `Services.allowed_spec`."""
    return gr.Dropdown(
        usual_specs(),
        value=value,
        label=label,
        multiselect=True,
        allow_custom_value=True,
        info=info,
    )
