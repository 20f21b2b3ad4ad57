"""`nemo-like-aligner report LOG_DIR ... [-o FILE]`."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

log = logging.getLogger(__name__)


def main(description: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("report", description=description)
    parser.add_argument("log_dirs", nargs="+", type=Path, metavar="LOG_DIR", help="a directory with metrics.jsonl")
    parser.add_argument("-o", "--output", type=Path, default="report.html", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--force", action="store_true", help="replace FILE even if it is not a report")
    args = parser.parse_intermixed_args(arguments)

    from nemo_like_aligner.tools.report.page import write_report  # after parsing, so that --help is fast

    output_path = args.output.expanduser()
    write_report([directory.expanduser() for directory in args.log_dirs], output_path, force=args.force)
    log.info("wrote the report to %s", output_path)
