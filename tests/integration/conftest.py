from tests.harness import fork_server  # noqa: F401
