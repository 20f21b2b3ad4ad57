"""The results of the checks, and their output."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nemo_like_aligner.common import UserError

OK, WARNING, FAILED, SKIPPED = "ok", "warning", "FAILED", "skipped"
RANK_CHECKS = COLLECTIVE, BACKENDS, LOGPROBS, TRAINING = "collective", "backends", "log-probs", "training step"
REINSTALL_HINT = "Reinstall with `pip install -c constraints.txt .` in a clone."
MAX_CAUSE_LENGTH = 600


class CheckResult(NamedTuple):
    status: str
    text: str


def run_check(check: Callable[[], CheckResult], hint: str) -> CheckResult:
    try:
        return check()
    except Exception as error:
        return CheckResult(FAILED, format_failure(error, hint))


def format_failure(error: Exception, hint: str) -> str:
    """Returns one line. The end of a log or traceback is retained, since it has the cause."""
    message = str(error) if isinstance(error, UserError) else "".join(traceback.format_exception_only(error))
    cause, *tracebacks = message.split("Traceback (most recent call last):")
    if tracebacks:
        cause += " ".join(line for line in tracebacks[-1].splitlines() if not line.startswith(" "))
    cause = " ".join(cause.split()).rstrip(".")
    if len(cause) > MAX_CAUSE_LENGTH:
        cause = f"{cause[: MAX_CAUSE_LENGTH // 3]} ... {cause[-MAX_CAUSE_LENGTH * 2 // 3 :]}"
    return f"{cause}. {hint}"


@dataclass(frozen=True)
class CheckReport:
    """Stores each status as a file in a local directory, so that child ranks can add results."""

    directory: Path

    def add_result(self, name: str, result: CheckResult, *, verbose: bool = True) -> None:
        (self.directory / name).write_text(result.status)
        if verbose:
            print(f"{result.status:8} {name:14} {result.text}", flush=True)

    def list_pending_checks(self) -> list[str]:
        return [name for name in RANK_CHECKS if not (self.directory / name).exists()]

    def list_failed_checks(self) -> list[str]:
        return sorted(path.name for path in self.directory.iterdir() if path.read_text() == FAILED)
