"""The settings of every kind that measures on a set of prompts."""

from typing import Literal

from pydantic import Field

from kvlens.inputs.conversation import Conversation
from kvlens.runs.base import ModelSettings

Scored = Literal["text", "replies"]


class PromptSetSettings(ModelSettings):
    prompts: list[str | Conversation] | None = None  # None for the shipped ones. A run does not keep them.
    source: str = ""  # the name of their file
    source_notes: list[str] = Field(default=[], max_length=16)  # on how it was read
    score: Scored | Literal["auto"] = "auto"  # auto: the replies, if the prompts are conversations
    longest_history: int | None = Field(default=None, ge=1)  # tokens; a longer conversation is left out

    @property
    def scored(self) -> Scored:
        if self.score != "auto":
            return self.score
        return "replies" if any(isinstance(prompt, Conversation) for prompt in self.prompts or ()) else "text"
