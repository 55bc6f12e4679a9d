"""What all tabs and visitors share, and what a visitor may ask of it."""

from dataclasses import dataclass, field

from kvlens import presets
from kvlens.caches import parse_spec
from kvlens.engines import EngineStore
from kvlens.errors import InputError
from kvlens.runner import Runner

from .streaming import Feeds


@dataclass(frozen=True)
class Services:
    local: bool  # only then may a visitor name this machine's files, or download whatever they like
    device: str = "auto"
    engine: str = "auto"
    runner: Runner = field(default_factory=Runner)
    feeds: Feeds = field(default_factory=Feeds)
    store: EngineStore = field(default_factory=EngineStore)

    def allowed_model(self, typed: str | None) -> str:
        model = (typed or "").strip()
        if not model:
            raise InputError("No model is chosen. Choose one from the menu.")
        if not self.local and model not in {preset.id for preset in presets.models()}:
            raise InputError("This server runs only the models in its menu. Run KV Lens locally for others.")
        return model

    def allowed_spec(self, typed: str) -> str:
        """The canonical form of a spec that a visitor wrote."""
        spec = parse_spec(typed)
        if spec.files and not self.local:
            raise InputError(
                "This server does not read files that a cache spec names. "
                "Use Calibrate FP8 scales, or run KV Lens locally."
            )
        return str(spec)
