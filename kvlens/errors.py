"""Errors whose message is meant for the user."""

from pydantic import ValidationError


class InputError(ValueError):
    """Something was asked for that cannot be done. The message names the cause and the way out."""


def first_line(error: BaseException) -> str:
    """Another library's exception as one line that can stand inside a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def describe_invalid(error: ValidationError) -> str:
    """The first thing that pydantic found wrong, as `field: problem`."""
    problem = error.errors()[0]
    field = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{field}: {message}" if field else message
