"""Safetensors and pickled PyTorch files, single or sharded."""

import pickle
import re
import zipfile
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_like_aligner.common import UserError
from nemo_like_aligner.common.files import translate_read_errors
from nemo_like_aligner.models.spec import Shape, TensorSlice
from nemo_like_aligner.models.weight_map import TensorStore

SHARD_BYTES = 2**30


class TensorFiles(TensorStore):
    """The files are memory-mapped, so only the slices that are read use memory."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._load_bin = lru_cache(maxsize=1)(lambda path: unpickle_tensors(path, path, mmap=zipfile.is_zipfile(path)))
        entries = [(name, path, shape) for path in paths for name, shape in self._read_shapes(path).items()]
        self._paths = {name: path for name, path, _ in entries}
        super().__init__({name: shape for name, _, shape in entries})

    def read(self, name: str, tensor_slice: TensorSlice = ()) -> Tensor:
        if (path := self._paths[name]).suffix != ".safetensors":
            return self._load_bin(path)[name][tensor_slice].clone()
        with safe_open(path, "pt") as file:
            return file.get_slice(name)[tensor_slice] if tensor_slice else file.get_tensor(name)

    def _read_shapes(self, path: Path) -> dict[str, Shape]:
        with translate_read_errors(path, "a file of weights"):
            if path.suffix != ".safetensors":
                return {name: tuple(tensor.shape) for name, tensor in self._load_bin(path).items()}
            with safe_open(path, "pt") as file:
                return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def unpickle_tensors(file: Any, label: object, *, mmap: bool = False, device: str = "cpu") -> Any:
    try:
        return torch.load(file, map_location=device, weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(f"{label} contains more than tensors, and loading it would run {match[1]}") from None
        if "not in the zipfile format" in str(error):
            raise ValueError(
                "it lacks the zip format of PyTorch 1.6 and later, without which PyTorch cannot load it safely. If it "
                "is older and you trust it, convert it with torch.save(torch.load(FILE, weights_only=False), FILE)"
            ) from None
        raise ValueError("it cannot be unpickled") from None  # PyTorch's message recommends an unsafe load


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # for example, a full disk
        raise OSError(str(error)) from error


def write_shards(directory: Path, prefix: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """Returns tensor name -> file name. At most one shard is in memory."""
    file_names: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush_shard() -> None:
        file_name = f"{prefix}-{len(set(file_names.values())) + 1:05d}.safetensors"
        write_tensors(directory / file_name, shard)
        file_names.update(dict.fromkeys(shard, file_name))
        shard.clear()

    for name, tensor in tensors:
        if shard and tensor.nbytes + sum(x.nbytes for x in shard.values()) > SHARD_BYTES:
            flush_shard()
        shard[name] = tensor
    if shard:
        flush_shard()
    return file_names
