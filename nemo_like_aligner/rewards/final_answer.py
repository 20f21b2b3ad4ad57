"""The `math` reward: whether the final answer of a response is correct."""

import re
from contextlib import suppress
from fractions import Fraction

from nemo_like_aligner.rewards.functions import register_reward

MAX_ANSWER_LENGTH = 200
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?")
# Applied in order. They reduce a formatted number to digits.
REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\{,\}", ","),
        ("\u2212", "-"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\(?:left|right|[!,; $%])|\^\{?\\circ\}?|[$%]|\*\*", ""),
        (r"(?<=\d)\s*\\text\{[^{}]*\}", ""),  # a unit
        (r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}", r"\1"),
        (r"(?<!\d)\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
        (r"\.\s*\Z", ""),
    ]
]
HASH_MARKER = re.compile(r"####[ \t]*(\S*)[ \t]*$", re.MULTILINE)  # with more words after it, it is a Markdown heading


@register_reward("math")
def score_final_answer(prompt: object, response: str, answer: object) -> float:
    """Return 1 or 0. The record's `answer` is the final answer, or a solution that marks it."""
    expected = _normalize_text(_extract_marked_answer(str(answer)) or str(answer))
    marked = _extract_marked_answer(response)
    if (number := _parse_number(expected)) is None:
        if not expected or len(expected) > MAX_ANSWER_LENGTH:
            raise ValueError("`answer` must be the final answer, or mark it with #### or \\boxed{}")
        return float("".join(_normalize_text(marked or response).split()) == "".join(expected.split()))
    candidates = NUMBER.findall(_normalize_text(marked or response))
    if marked and (len(candidates) != 1 or re.search(r"[\\^]", _normalize_text(marked))):  # guesses, or a formula
        return 0.0
    return float(bool(candidates) and _parse_number(candidates[-1]) == number)


def _extract_marked_answer(text: str) -> str | None:
    """Return the content of the last \\boxed{}, or else the value after the last ####."""
    if (boxed := text.rfind("\\boxed{")) < 0:
        last_line = text.rstrip().rpartition("\n")[2]
        if "####" in last_line:
            return last_line.rpartition("####")[2].strip()
        values = reversed(HASH_MARKER.findall(text))
        return next((value for value in values if _parse_number(_normalize_text(value)) is not None), None)
    depth, content = 1, text[boxed + len("\\boxed{") :]
    for end, character in enumerate(content):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return content[:end]
    return None


def _normalize_text(text: str) -> str:
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def _parse_number(text: str) -> Fraction | None:
    with suppress(ValueError, ZeroDivisionError):
        if NUMBER.fullmatch(text):
            return Fraction(text.replace(",", ""))
    return None
