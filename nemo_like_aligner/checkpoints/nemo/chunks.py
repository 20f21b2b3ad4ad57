"""megatron-core's two weight formats, zarr and torch_dist. Both store full tensors in chunks."""

import io
import itertools
import json
import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import filesystem, metadata

from nemo_like_aligner.checkpoints.nemo.archive import Archive, ArchiveWriter
from nemo_like_aligner.checkpoints.tensor_files import unpickle_tensors
from nemo_like_aligner.common import UserError
from nemo_like_aligner.models.family import SupportedValues, validate_fields
from nemo_like_aligner.models.spec import Shape, TensorSlice
from nemo_like_aligner.models.weight_map import FusedWeight, TensorStore

WEIGHTS_PREFIX = "model_weights/"
BACKEND_FILE = WEIGHTS_PREFIX + "metadata.json"
ZIP_HEADER_BYTES = 30
ZARR_DTYPES = {"bfloat16": torch.bfloat16, "<f2": torch.float16, "<f4": torch.float32}
ZARR_VALUES: SupportedValues = {"dtype": ZARR_DTYPES, "compressor": (None,), "filters": (None, []), "order": ("C",)}


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    load: Callable[[], Tensor]


class ChunkedTensors(TensorStore):
    """Loads only the chunks that overlap the requested slice."""

    def __init__(self, archive: Archive) -> None:
        with archive[BACKEND_FILE].translate_read_errors("JSON"):
            backends = dict(json.loads(archive[BACKEND_FILE].read()))
        validate_fields(archive.source, backends, {"sharded_backend": ("zarr", "torch_dist")})
        tensors = list((_list_zarr if backends["sharded_backend"] == "zarr" else _list_torch_dist)(archive))
        self._source, self._chunks = archive.source, {name: chunks for name, _, chunks in tensors}
        super().__init__({name: shape for name, shape, _ in tensors})

    def read(self, name: str, tensor_slice: TensorSlice = ()) -> Tensor:
        slices = itertools.zip_longest(self.shape(name), tensor_slice)
        requested = [range(size)[axis_slice or slice(None)] for size, axis_slice in slices]
        result, element_count = None, 0
        for chunk in self._chunks[name]:
            axes = zip(requested, chunk.offsets, chunk.sizes, strict=True)
            overlap = [range(max(x.start, start), min(x.stop, start + size)) for x, start, size in axes]
            if all(overlap):
                values = chunk.load()[_shift_ranges(overlap, chunk.offsets)]
                result = values.new_empty([len(x) for x in requested]) if result is None else result
                result[_shift_ranges(overlap, [x.start for x in requested])] = values
                element_count += values.numel()
        if result is None or element_count != result.numel():
            raise UserError(f"{self._source} is missing a chunk of {name}")
        return result


def _shift_ranges(ranges: list[range], origin: Iterable[int]) -> TensorSlice:
    return tuple(slice(x.start - start, x.stop - start) for x, start in zip(ranges, origin, strict=True))


def _list_zarr(archive: Archive) -> Iterator[tuple[str, Shape, list[Chunk]]]:
    """The zarr library supports neither bfloat16 nor tar files, and reads a missing chunk as zeros."""

    def load_chunk(name: str, dtype: torch.dtype, sizes: Shape) -> Tensor:
        with archive[name].translate_read_errors("a zarr chunk"):
            data = archive[name].map_bytes(0, math.prod(sizes) * dtype.itemsize)
        return torch.from_numpy(data).view(dtype).view(sizes)

    for name, member in archive.members.items():
        if name.startswith(WEIGHTS_PREFIX + "model.") and name.endswith("/.zarray"):
            with member.translate_read_errors("a zarr array"):
                array, directory, chunks = json.loads(member.read()), name.removesuffix("/.zarray"), []
                validate_fields(member.label, array, ZARR_VALUES)
                shape, sizes, dtype = tuple(array["shape"]), tuple(array["chunks"]), ZARR_DTYPES[array["dtype"]]
                for indices in itertools.product(*(range(-(-a // b)) for a, b in zip(shape, sizes, strict=True))):
                    file_name = f"{directory}/{array.get('dimension_separator', '.').join(map(str, indices))}"
                    offsets = tuple(index * size for index, size in zip(indices, sizes, strict=True))
                    chunks.append(Chunk(offsets, sizes, partial(load_chunk, file_name, dtype, sizes)))
            yield directory.removeprefix(WEIGHTS_PREFIX), shape, chunks


class _Stub(dict):
    """Replaces every class and function that a pickle references. It stores the pickled state and runs nothing."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        """A new class for each reference, because a pickle can set attributes on a class."""
        return tuple if (module, name) == ("torch", "Size") else type(name, (_Stub,), {})


def _list_torch_dist(archive: Archive) -> Iterator[tuple[str, Shape, list[Chunk]]]:
    """PyTorch's reader would execute any code in the pickled index."""

    def load_chunk(file_name: str, offset: int, length: int, sizes: Shape) -> Tensor:
        member = archive[WEIGHTS_PREFIX + file_name]
        with member.translate_read_errors("a torch_dist shard"):
            return _view_saved_tensor(member.map_bytes(offset, length), member.label).view(sizes)

    index_member = archive[WEIGHTS_PREFIX + ".metadata"]
    with index_member.translate_read_errors("a torch_dist index"):
        index = _StubUnpickler(io.BytesIO(index_member.read())).load()
        locations = {(key.fqn, getattr(key, "offset", None)): x for key, x in index.storage_data.items()}
        for name, entry in index.state_dict_metadata.items():
            if hasattr(entry, "chunks"):  # the other entries are Transformer Engine's FP8 state
                chunks = []
                for chunk in entry.chunks:
                    location = locations[name, chunk.offsets]
                    load = partial(load_chunk, location.relative_path, location.offset, location.length, chunk.sizes)
                    chunks.append(Chunk(chunk.offsets, chunk.sizes, load))
                yield name, entry.size, chunks


class _MappedFile(io.RawIOBase):
    """A file object over memory-mapped bytes, which BytesIO would copy."""

    def __init__(self, data: np.ndarray) -> None:
        self._data, self._position = data, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._data[self._position : self._position + len(buffer)]
        buffer[: len(data)] = data.data
        self._position += len(data)
        return len(data)


def _view_saved_tensor(data: np.ndarray, label: str) -> Tensor:
    """Views the bytes that `torch.save` wrote, so that only the requested slice is read from the disk."""
    meta_tensor = unpickle_tensors(_MappedFile(data), label, device="meta")
    with zipfile.ZipFile(_MappedFile(data)) as archive:
        (entry,) = (x for x in archive.infolist() if "/data/" in x.filename and x.compress_type == zipfile.ZIP_STORED)
    start = entry.header_offset + ZIP_HEADER_BYTES
    start += sum(struct.unpack("<HH", data[start - 4 : start].data))  # the lengths of the name and the padding
    values = torch.from_numpy(data[start : start + entry.file_size]).view(meta_tensor.dtype)
    return values.as_strided(meta_tensor.shape, meta_tensor.stride(), meta_tensor.storage_offset())


def write_torch_dist(archive: ArchiveWriter, tensors: Iterable[tuple[FusedWeight, Tensor]], layer_count: int) -> None:
    """Streams one chunk at a time into the tar file. PyTorch's writer needs all tensors in memory."""
    entries: dict[str, Any] = {}
    locations = {}
    for index, (weight, tensor) in enumerate(tensors):
        shape, offsets = tensor.shape, [0] * tensor.ndim
        if weight.stack_index is not None:
            tensor, shape, offsets = tensor[None], torch.Size([layer_count, *shape]), [weight.stack_index, *offsets]
        properties = metadata.TensorProperties(tensor.dtype)
        entry = entries.setdefault(weight.name, metadata.TensorStorageMetadata(properties, shape, []))
        entry.chunks.append(metadata.ChunkStorageMetadata(torch.Size(offsets), tensor.shape))
        file_name, content = f"__0_{index}.distcp", save_to_buffer(tensor)
        locations[metadata.MetadataIndex(weight.name, offsets)] = filesystem._StorageInfo(file_name, 0, content.tell())
        archive.add_member(WEIGHTS_PREFIX + file_name, content)
    archive.add_member(WEIGHTS_PREFIX + ".metadata", pickle.dumps(metadata.Metadata(entries, storage_data=locations)))
    archive.add_member(WEIGHTS_PREFIX + "common.pt", save_to_buffer({}))
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    archive.add_member(BACKEND_FILE, json.dumps(backends | {f"{name}_version": 1 for name in backends}).encode())


def save_to_buffer(content: object) -> io.BytesIO:
    if isinstance(content, Tensor) and content.untyped_storage().nbytes() > content.nbytes:
        content = content.clone()  # torch.save writes the full storage of a view
    torch.save(content, buffer := io.BytesIO())
    return buffer
