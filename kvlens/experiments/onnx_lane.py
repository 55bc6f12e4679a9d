"""A lane of a comparison that runs in ONNX Runtime."""

from typing import Any

from kvlens.engines import Prefill
from kvlens.engines.onnx_cache import FORMS
from kvlens.engines.onnx_engine import OnnxEngine
from kvlens.engines.onnx_export import check_memory, kept_export
from kvlens.experiments.lane import LiveLane
from kvlens.runs import Watch


class OnnxLane(LiveLane):
    """It takes the shared prefill like any lane, and from then on its engine is the model's export."""

    engine: Any

    def __init__(self, model: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._model = model
        self._description["runtime"] = "ONNX Runtime"

    def start(self, prefill: Prefill, watch: Watch) -> None:
        form = FORMS[self.spec.backend.bits.keys]
        folder = kept_export(self._model, form, watch)
        check_memory(self._model, exporting=False)
        self.engine = OnnxEngine(folder, form, self.engine.geometry, self.engine.tokenizer, watch)
        self._description["runtime"] = self.engine.name
        super().start(prefill, watch)

    def _peak_of_next_step(self) -> None:
        """torch's profiler does not see the runtime's allocations, so there is only the warm-up."""
        if not self.step_seconds:
            super()._peak_of_next_step()
