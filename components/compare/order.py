"""A comparison as the page or the API asks for it, checked on the server."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from pydantic import ValidationError

from kvlens import presets
from kvlens.engines.text import check_prompt
from kvlens.errors import InputError, describe_invalid
from kvlens.experiments.compare.calibrated import CalibratedComparison, compare_calibrated
from kvlens.inputs.textfiles import normalize_line_ends
from kvlens.runner import Task

from ..shell import limits
from ..shell.services import Services


def comparison(services: Services, model: str, prompt: str, caches: Sequence[str], **options: Any) -> Task:
    """`options` are further fields of the settings. Nothing that only a browser enforces is relied on."""
    if not 1 <= len(caches) <= limits.MAX_LANES:
        raise InputError(f"Give from 1 to {limits.MAX_LANES} caches to compare.")
    prompt = checked_prompt(services, prompt)
    preset = preset_with_text(prompt)
    fields = {
        "model": services.allowed_model(model),
        "prompt": prompt,
        "caches": [services.allowed_lane(spec) for spec in caches],
        "preset": preset and preset.name,
        "expected_answer": preset and preset.answer,
        **services.machine,
    }
    try:
        settings = CalibratedComparison.model_validate(options | fields)
    except ValidationError as error:
        raise InputError(f"A setting is not valid ({describe_invalid(error)}).") from error
    services.check_limit("new tokens", settings.max_new_tokens, limits.PUBLIC_NEW_TOKENS)
    if settings.max_new_tokens > limits.MAX_NEW_TOKENS:
        raise InputError(f"The app writes at most {limits.MAX_NEW_TOKENS:,} new tokens. Use kvlens compare.")
    return Task(compare_calibrated, settings, shared=preset is not None)


def checked_prompt(services: Services, text: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError("The prompt is empty. Type one, upload a text file or choose a preset.")
    if len(text) > limits.MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"The prompt is over {limits.MAX_PROMPT_CHARACTERS:,} characters long. Use a shorter one."
        )
    text = normalize_line_ends(text)
    check_prompt(text)
    services.check_limit("bytes in a prompt", len(text.encode()), limits.PUBLIC_PROMPT_BYTES)
    return text


def preset_with_text(text: str) -> presets.PromptPreset | None:
    """A preset that was edited is no longer that preset: its answer is not looked for, nor its run shared."""
    return _presets_by_text().get(text.strip())


@cache
def _presets_by_text() -> dict[str, presets.PromptPreset]:
    return {preset.text: preset for preset in presets.prompts()}
