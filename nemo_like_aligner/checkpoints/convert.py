"""Writing a checkpoint in another format, one tensor at a time."""

from itertools import chain
from pathlib import Path

import torch

from nemo_like_aligner.checkpoints import huggingface, peft
from nemo_like_aligner.checkpoints.checkpoint import FIRST_ROW, Checkpoint
from nemo_like_aligner.checkpoints.nemo.archive import ArchiveWriter
from nemo_like_aligner.checkpoints.nemo.lora import write_nemo_adapter
from nemo_like_aligner.checkpoints.nemo.model import write_nemo
from nemo_like_aligner.common.files import write_atomically
from nemo_like_aligner.models.spec import HEAD, TensorKey


def convert_checkpoint(model: Checkpoint, target: Path, *, merge: bool, dtype: torch.dtype | None = None) -> None:
    """Writes a .nemo if `target` has that suffix, else a directory. Without `merge`, an adapter stays an adapter."""
    adapter = None if merge else model.adapter
    if adapter and dtype:
        adapter = adapter.with_tensors({key: x.to(dtype) for key, x in adapter.get_tensors().items()} | adapter.head)
    if target.suffix == ".nemo":
        with write_atomically(target) as path, ArchiveWriter(path, "w") as archive:
            return write_nemo_adapter(archive, model, adapter) if adapter else write_nemo(archive, model, dtype)
    with write_atomically(target) as directory:
        directory.mkdir()
        if adapter:
            return peft.write_peft(directory, model, adapter)
        tensors = chain(model.get_tensors(dtype), [(HEAD, model.head[HEAD])] if model.head else [])
        file_names = huggingface.write_weights(directory, "model", model, tensors)
        dtype = dtype or model.read(TensorKey("o", 0), FIRST_ROW).dtype
        return huggingface.write_model_files(directory, model, file_names, dtype, model.head)
