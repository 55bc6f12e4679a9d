"""Whether a text gives the answer that was expected."""

import re
from decimal import Decimal

from kvlens.inputs.found import FINAL_ANSWER

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def contains_answer(text: str, answer: str) -> bool:
    """As whole words, so that 47110 does not pass for 4711. After GSM8K's mark, the answer must be the
    text's final number, since its working may pass through any."""
    if answer.startswith(FINAL_ANSWER) and (expected := _final_number(answer)) is not None:
        return _final_number(text) == expected
    words = r"\s+".join(map(re.escape, answer.split()))
    return re.search(rf"(?<!\w){words}(?!\w)", text, re.IGNORECASE) is not None


def _final_number(text: str) -> Decimal | None:
    _, mark, after = text.rpartition(FINAL_ANSWER)
    numbers = _NUMBER.findall(after)
    return Decimal(numbers[0 if mark else -1].replace(",", "")) if numbers else None
