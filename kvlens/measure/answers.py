"""Whether a text gives the answer that was expected."""

import re


def contains_answer(text: str, answer: str) -> bool:
    """As whole words, so that 47110 does not pass for 4711."""
    words = r"\s+".join(map(re.escape, answer.split()))
    return re.search(rf"(?<!\w){words}(?!\w)", text, re.IGNORECASE) is not None
