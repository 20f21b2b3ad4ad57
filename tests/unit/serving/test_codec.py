"""The binary tensor format of the PyTriton front end."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from nemo_like_aligner.serving.frontend import codec

NUMERIC_DTYPES = [dtype for name, dtype in codec.DTYPES.items() if name != "BYTES"]
SHAPES = numpy_strategies.array_shapes(min_dims=0, min_side=0)


def encode_to_bytes(header, arrays):
    return b"".join(codec.encode_message(header, arrays))


@given(numpy_strategies.arrays(st.sampled_from(NUMERIC_DTYPES), SHAPES), st.lists(st.binary()))
def test_a_message_survives_a_round_trip(numbers, strings):
    arrays = {"numbers": numbers.T, "strings": np.array(strings, object)}
    header, decoded = codec.read_message(io.BytesIO(encode_to_bytes({"model": "é"}, arrays)))
    assert header == {"model": "é"} and decoded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(decoded[name], array, strict=True)


def test_tensors_have_the_layout_of_tritons_binary_extension():
    entries, buffers = codec.encode_tensors({"ids": np.array([[1, 258]], np.int16), "texts": np.array(["é", ""])})
    assert [bytes(buffer) for buffer in buffers] == [b"\1\0\2\1", b"\2\0\0\0\xc3\xa9\0\0\0\0"]
    assert entries == [
        {"name": "ids", "datatype": "INT16", "shape": (1, 2), "parameters": {"binary_data_size": 4}},
        {"name": "texts", "datatype": "BYTES", "shape": (2,), "parameters": {"binary_data_size": 10}},
    ]


def test_a_truncated_message_is_an_error():
    message = encode_to_bytes({}, {"values": np.arange(3)})
    for length in range(len(message)):
        with pytest.raises(EOFError):
            codec.read_message(io.BytesIO(message[:length]))
