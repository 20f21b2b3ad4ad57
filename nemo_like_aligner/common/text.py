"""Type aliases for text, shared by the tokenizer files and the data formats."""

from typing import Any

Messages = list[dict[str, Any]]  # `role`, `content`, and any other field that a chat template reads
Span = tuple[int, int]  # start and exclusive end
Encoded = tuple[list[int], list[Span]]  # token ids and, if requested, the character span of each
