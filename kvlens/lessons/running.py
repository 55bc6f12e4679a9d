"""What a lesson runs, and its recorded run."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvlens import presets
from kvlens.caches import parse_spec
from kvlens.errors import InputError, describe_invalid
from kvlens.inputs.textfiles import read_json_object
from kvlens.lessons.files import Lesson, Shelf, shelf
from kvlens.runs import ModelSettings, Run
from kvlens.runs.base import Record
from kvlens.runs.inside import InsideSettings


def settings_of(lesson: Lesson, device: str = "auto", engine: str = "auto") -> ModelSettings:
    kind = lesson.kind.settings
    fields = {"device": device, "engine": engine, **lesson.settings, "model": lesson.model}
    try:
        if lesson.prompt_preset:
            fields["prompt"] = presets.prompt(lesson.prompt_preset).text
        if unknown := sorted(set(fields) - set(kind.model_fields)):
            raise InputError(
                f"{lesson.experiment} has no setting {unknown[0]}; it has {', '.join(kind.model_fields)}."
            )
        settings = kind.model_validate(fields)
        for spec in getattr(settings, "caches", None) or ():
            parse_spec(spec)
    except (InputError, ValidationError) as error:
        reason = f"{describe_invalid(error)}." if isinstance(error, ValidationError) else error
        raise InputError(f"The lesson {lesson.name}.toml has a bad setting: {reason}") from error
    return settings


def runnable_shelf() -> Shelf:
    """The lessons whose settings are valid too."""
    read = shelf()
    runnable, faults = [], list(read.faults)
    for lesson in read.lessons:
        try:
            settings_of(lesson)
            runnable.append(lesson)
        except InputError as error:
            faults.append(str(error))
    return Shelf(runnable, faults)


def recording_path(lesson: Lesson) -> Path:
    return presets.folder() / "recorded" / "lessons" / f"{lesson.name}.json"


def recorded_run(lesson: Lesson) -> Run:
    """One that was made with other settings would not show what the text describes."""
    try:
        document = read_json_object(recording_path(lesson))
        run = lesson.kind.run.model_validate(document)
        if _asked(run.settings) == _asked(settings_of(lesson)) and run.status == "done":
            return run
    except (InputError, ValidationError):
        pass
    raise InputError(
        "This lesson has no recorded run of its present settings. Its teacher can make one with "
        f"`python -m benchmarks.lessons --record --lesson {lesson.name}`."
    )


def _asked(settings: Record) -> dict[str, Any]:
    return settings.model_dump(exclude={"device", "engine"})


def opening_inside() -> InsideSettings:
    """What Inside the cache opens on: a head that has both an outlier channel and a sink."""
    model, prompt = presets.models()[0].id, presets.prompts()[0].text
    return InsideSettings(model=model, prompt=prompt, cache="quanto:4", layer=13, head=3)


def inside_recording_path() -> Path:
    return presets.folder() / "recorded" / "inside.json"
