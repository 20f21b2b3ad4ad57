"""The baseline programs and their shared code. All except `local_forward` run in a baseline's environment."""
