"""Errors, files, configs and registries. Importing this package loads no PyTorch."""

from nemo_like_aligner.common.config import AtLeastTwo, BatchConfig, Config, Text, option, require_value, section
from nemo_like_aligner.common.errors import PHASES, OutOfMemoryError, UserError
from nemo_like_aligner.common.registry import Registry
from nemo_like_aligner.common.text import Encoded, Messages, Span
from nemo_like_aligner.common.user_code import import_object, import_plugins
