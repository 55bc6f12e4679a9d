"""Reads presets/lessons/: one TOML file a lesson. docs/learn.md describes the format."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from kvlens import presets
from kvlens.errors import InputError, describe_invalid
from kvlens.inputs.textfiles import read_text
from kvlens.kinds import KINDS, Kind

SCHEMA = 1
NAME = r"[a-z][a-z0-9_]*"
PLACEHOLDER = re.compile(rf"\{{({NAME})\}}")
PATH_STEP = re.compile(r"\.?([a-z_][a-z0-9_]*)|\[([^\[\]]+)\]")
_TERM = rf"\s*({NAME}|-?\d+(?:\.\d+)?)\s*"
_CLAIM = re.compile(rf"{_TERM}(<=|>=|==|!=|<|>){_TERM}", re.ASCII)


class Comparison(NamedTuple):
    """Each side is a figure's name or a number."""

    left: str
    sign: str
    right: str

    @classmethod
    def parse(cls, claim: str) -> Self:
        if (match := _CLAIM.fullmatch(claim)) is None:
            raise ValueError(f"write {claim!r} as two figures or numbers around <, <=, ==, !=, >= or >")
        return cls(*match.groups())

    @property
    def figures(self) -> list[str]:
        return [side for side in (self.left, self.right) if side[0].isalpha()]


def _checked_claim(claim: str) -> str:
    if not Comparison.parse(claim).figures:
        raise ValueError(f"{claim!r} names no figure")
    return claim


def _checked_path(path: str) -> str:
    if not path or PATH_STEP.sub("", path):
        raise ValueError(f"{path!r} is no path into a run, such as lanes[packed:4].kl_mean")
    return path


def _checked_kind(name: str) -> str:
    if name not in (known := [name for name, kind in KINDS.items() if kind.uses_store]):
        raise ValueError(f"choose from {', '.join(known)}")
    return name


Claim = Annotated[str, AfterValidator(_checked_claim)]
RunPath = Annotated[str, AfterValidator(_checked_path)]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Quantity(_Part):
    """Something of the run. A path may begin with, and its brackets hold, a figure defined before it."""

    of: RunPath
    over: RunPath | None = None  # divided by this
    minus: RunPath | None = None
    matching: RunPath | None = None  # the share of places at which two lists agree
    unit: Literal["number", "nats", "percent", "times", "bytes", "text"] = "number"

    @model_validator(mode="after")
    def _one_operation(self) -> Self:
        if len(self.paths) > 2:
            raise ValueError("give only one of over, minus and matching")
        return self

    @property
    def paths(self) -> list[str]:
        return [path for path in (self.of, self.over, self.minus, self.matching) if path]


class Choice(_Part):
    text: str = Field(min_length=1)
    right_if: list[Claim] = Field(min_length=1)
    usual: bool = False  # the one that the lesson expects to be right


class Bars(_Part):
    title: str
    key: str = ""
    bars: dict[str, str] = Field(min_length=1)  # label -> figure
    log: bool = False


class Finding(_Part):
    """Its title and text are shown only if the run bears out its claims."""

    title: str
    text: str
    claims: list[Claim] = []
    table: list[list[str]] = []  # the headers, then the rows
    charts: list[Bars] = []
    run_charts: list[str] = []  # titles of charts in the run's own report


class Lesson(_Part):
    name: str  # of its file
    order: int = 100
    title: str = Field(min_length=1)
    introduction: str
    question: str = Field(min_length=1)
    choices: list[Choice] = Field(min_length=2)
    experiment: Annotated[str, AfterValidator(_checked_kind)]
    prompt_preset: str | None = None  # its text becomes the setting `prompt`
    settings: dict[str, Any]
    figures: dict[Annotated[str, Field(pattern=f"^{NAME}$")], Quantity]
    findings: list[Finding] = Field(min_length=1)
    next_step: str = ""

    @property
    def kind(self) -> Kind:
        return KINDS[self.experiment]

    @property
    def model(self) -> str:
        return str(self.settings.get("model") or presets.models()[0].id)

    @property
    def usual(self) -> Choice:
        return next(choice for choice in self.choices if choice.usual)

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        if sum(choice.usual for choice in self.choices) != 1:
            raise ValueError("exactly one of the choices needs usual = true")
        if unknown := sorted(set(self._figures_used()) - set(self.figures)):
            raise ValueError(f"the figure {unknown[0]} is used, and is not under [figures]")
        if any(len({*map(len, finding.table)}) > 1 for finding in self.findings):
            raise ValueError("the rows of a table must be equally long")
        return self

    def _figures_used(self) -> Iterator[str]:
        claims = [claim for choice in self.choices for claim in choice.right_if]
        for finding in self.findings:
            claims += finding.claims
            for text in (finding.title, finding.text, *(cell for row in finding.table for cell in row)):
                yield from PLACEHOLDER.findall(text)
            for chart in finding.charts:
                yield from chart.bars.values()
        for claim in claims:
            yield from Comparison.parse(claim).figures


@dataclass(frozen=True)
class Shelf:
    lessons: list[Lesson]  # in their order
    faults: list[str]  # a message for each file that is no lesson

    def named(self, name: str) -> Lesson:
        known = {lesson.name.lower(): lesson for lesson in self.lessons}
        if (lesson := known.get(str(name).strip().lower())) is None:
            raise InputError(f"There is no lesson named {name!r}. Choose one of: {', '.join(known)}.")
        return lesson


def shelf() -> Shelf:
    """One broken file costs only its own lesson."""
    lessons, faults = [], []
    for path in sorted((presets.folder() / "lessons").glob("[!.]*.[tT][oO][mM][lL]")):
        try:
            lessons.append(read_lesson(path))
        except InputError as error:
            faults.append(str(error).replace(str(path), path.name))  # visitors see it
    return Shelf(sorted(lessons, key=lambda lesson: lesson.order), faults)


def read_lesson(path: Path) -> Lesson:
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"The lesson {path.name} is not valid TOML: {error}.") from error
    if document.pop("schema", None) != SCHEMA:
        raise InputError(f"The lesson {path.name} must begin with `schema = {SCHEMA}`, the format read here.")
    try:
        return Lesson.model_validate(document | {"name": path.stem})
    except ValidationError as error:
        raise InputError(f"The lesson {path.name} needs mending ({describe_invalid(error)}).") from error


def paragraphs(text: str) -> list[str]:
    """A blank line parts them; other line ends are the file's, not the text's."""
    return [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]
