"""The wire format, the PyTriton server and its client."""

import os

TOKEN_VARIABLE = "NEMO_LIKE_ALIGNER_TOKEN"  # defined here so that the launcher reads it without importing torch
STATUS_MODEL, POLICY_MODEL = "status", "policy"


def get_access_token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE) or None
