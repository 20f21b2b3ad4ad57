"""Triton's binary tensor extension: a JSON header, then each tensor's bytes. Used over HTTP and the Unix socket.

Unlike a pickle, it does not depend on the Python and numpy versions at either end.
"""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from io import BufferedIOBase
from typing import Any

import numpy as np

Arrays = Mapping[str, np.ndarray]
Header = dict[str, Any]
LENGTH_PREFIX = struct.Struct("<I")
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{f"{kind.upper()}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}


def get_datatype(dtype: np.dtype) -> str:
    if dtype.kind in "SU":
        return "BYTES"
    if dtype not in DATATYPES:
        raise TypeError(f"Triton has no datatype for dtype={dtype}")
    return DATATYPES[dtype]


def encode_tensors(arrays: Arrays) -> tuple[list[Header], list[memoryview]]:
    """Returns the header entry and the buffer of each array. A contiguous numeric array is not copied."""
    entries, buffers = [], []
    for name, array in arrays.items():
        datatype = get_datatype(array.dtype)
        buffer = _encode_strings(array) if datatype == "BYTES" else array.ravel().view(np.uint8).data
        parameters = {"binary_data_size": len(buffer)}
        entries.append({"name": name, "datatype": datatype, "shape": array.shape, "parameters": parameters})
        buffers.append(buffer)
    return entries, buffers


def read_tensors(stream: BufferedIOBase, entries: Iterable[Header]) -> dict[str, np.ndarray]:
    arrays = {}
    for entry in entries:
        buffer = _read_exactly(stream, entry["parameters"]["binary_data_size"])
        if entry["datatype"] == "BYTES":
            array = _decode_strings(buffer.data, math.prod(entry["shape"]))
        else:
            array = buffer.view(DTYPES[entry["datatype"]])
        arrays[entry["name"]] = array.reshape(entry["shape"])
    return arrays


def encode_message(header: Header, arrays: Arrays) -> list[bytes | memoryview]:
    entries, buffers = encode_tensors(arrays)
    encoded_header = json.dumps(header | {"tensors": entries}).encode()
    return [LENGTH_PREFIX.pack(len(encoded_header)), encoded_header, *buffers]


def write_message(stream: BufferedIOBase, message: Iterable[bytes | memoryview]) -> None:
    stream.writelines(message)
    stream.flush()


def read_message(stream: BufferedIOBase) -> tuple[Header, dict[str, np.ndarray]]:
    (header_length,) = LENGTH_PREFIX.unpack(_read_exactly(stream, LENGTH_PREFIX.size).data)
    header = json.loads(_read_exactly(stream, header_length).tobytes())
    return header, read_tensors(stream, header.pop("tensors"))


def _read_exactly(stream: BufferedIOBase, byte_count: int) -> np.ndarray:
    buffer = np.empty(byte_count, np.uint8)
    if (read_count := stream.readinto(buffer.data)) != byte_count:
        raise EOFError(f"the stream ended after {read_count} of {byte_count} bytes")
    return buffer


def _encode_strings(array: np.ndarray) -> memoryview:
    elements = (element.encode() if isinstance(element, str) else element for element in array.flat)
    return memoryview(b"".join(LENGTH_PREFIX.pack(len(element)) + element for element in elements))


def _decode_strings(buffer: memoryview, element_count: int) -> np.ndarray:
    array, offset = np.empty(element_count, object), 0
    for index in range(element_count):
        start = offset + LENGTH_PREFIX.size
        offset = start + LENGTH_PREFIX.unpack_from(buffer, offset)[0]
        array[index] = bytes(buffer[start:offset])
    return array
