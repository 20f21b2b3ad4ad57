"""Alignment of large language models on megatron-core."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nemo_like_aligner.common import UserError

if TYPE_CHECKING:
    from nemo_like_aligner.policy import Policy
    from nemo_like_aligner.serving.http import HttpClient

__all__ = ["HttpClient", "Policy", "UserError"]
_LAZY_MODULES = {"HttpClient": "serving.http", "Policy": "policy"}


def __getattr__(name: str) -> Any:
    """On first use, so that a command's --help loads no PyTorch."""
    if name not in _LAZY_MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
