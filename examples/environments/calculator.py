"""An arithmetic task that requires a calculator tool. Actions are free text."""

import operator
import random
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
PROMPT_TEMPLATE = """Use the calculator, then answer.
Question: What is 12 * 34?
calc 12 * 34
Result: 408
answer 408
Question: What is {}?
"""


class Calculator:
    """End each turn at a newline. The reward is 1 for the correct answer, and -0.1 for an invalid command."""

    def __init__(self, digits: int = 3) -> None:
        self.digits = digits

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[str, dict]:
        rng = random.Random(seed)
        first, second = (rng.randrange(10 ** (self.digits - 1), 10**self.digits) for _ in range(2))
        symbol = rng.choice(list(OPERATIONS))
        self.answer = OPERATIONS[symbol](first, second)
        return PROMPT_TEMPLATE.format(f"{first} {symbol} {second}"), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        # The model's text is parsed with regular expressions, and never executed.
        if answer := re.match(r"\s*answer\s+(-?\d{1,30})", action):
            is_correct = int(answer[1]) == self.answer
            return "", float(is_correct), True, False, {"is_success": is_correct}
        if call := re.match(r"\s*calc\s+(-?\d{1,30})\s*([-+*])\s*(-?\d{1,30})", action):
            result = OPERATIONS[call[2]](int(call[1]), int(call[3]))
            return f"Result: {result}\n", 0.0, False, False, {"is_success": False}
        return "Write calc or answer.\n", -0.1, False, False, {"is_success": False}
