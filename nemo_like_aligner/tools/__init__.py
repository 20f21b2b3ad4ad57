"""Commands that take flags: doctor, report and the SteerLM data scripts."""

import argparse


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)
