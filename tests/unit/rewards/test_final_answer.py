"""The `math` reward function."""

import pytest

from nemo_like_aligner.rewards.final_answer import score_final_answer


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("She makes 9 * 2 = $18 a day.", "16 - 7 = 9\n#### 18", 1),
        ("18 eggs, so 19", "18", 0),
        ("#### 1,250.00\nQuestion 2: add 3", 1250, 1),
        (r"so \boxed{\frac{1}{2}} of 8", "0.5", 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        ("the answer is **-3**.", "#### -3", 1),
        ("10-3", "-3", 0),
        ("the answer is -3", "3", 0),
        ("#### 17 or 18", "18", 0),
        (r"\boxed{\sqrt{2}}", "2", 0),
        (r"\boxed{x^{2} + 1}", r"so \boxed{x^{2}+1}", 1),
        ("#### Step 3: add\nThe answer is 18.", "18", 1),
        ("#### Step 3: add\nThe answer is 18.", "3", 0),
        ("#### Answer\n18", "18", 1),
        (r"\boxed{\textbf{18}}", "18", 1),
        (r"\boxed{18\ \text{eggs}}", "18", 1),
        (r"\boxed{\text{B}}", "B", 1),
        (r"\boxed{\dfrac{\pi}{2}}", r"\frac{\pi}{2}", 1),
        ("so 6*3", "63", 0),
        (r"\boxed{2\frac{1}{2}}", "10.5", 0),
        ("1/0", "0", 0),
        ("", "4", 0),
        ("9" * 5000, "4", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_a_correct_final_answer_is_rewarded(response, answer, reward):
    assert score_final_answer("", response, answer) == reward
