"""Tensors and tokens in the SDK's protobuf messages."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tinker.proto import tinker_public_pb2 as proto

from toolgym.errors import InputError
from toolgym_tinker.server import limits
from toolgym_tinker.server.prompts import Chunk, Image, refusal_of

_DTYPES: dict[int, type[np.generic]] = {
    proto.DTYPE_FLOAT32: np.float32,
    proto.DTYPE_INT64: np.int64,
    proto.DTYPE_INT32: np.int32,
}


def read_chunk(chunk: proto.Chunk) -> Chunk:
    if chunk.HasField("encoded_text"):
        return list(_array(chunk.encoded_text.tokens, np.int32).tolist())
    if not chunk.HasField("image"):
        raise refusal_of("image_asset_pointer" if chunk.HasField("image_asset_pointer") else None)
    if (image := chunk.image).HasField("override_dimensions"):
        raise InputError("this server has no override_dimensions: resize the image before sending it")
    return Image(image.data, image.expected_tokens if image.HasField("expected_tokens") else None)


def read_tensor(tensor: proto.Tensor) -> NDArray[Any]:
    if tensor.dtype not in _DTYPES:
        raise InputError("a tensor must be of float32 or of integers")
    dtype, sparse = _DTYPES[tensor.dtype], tensor.sparse_csr
    if not tensor.HasField("sparse_csr"):
        return shaped(_array(tensor.dense, dtype), tensor.shape)
    indices = (_array(data, np.int64) for data in (sparse.crow_indices, sparse.col_indices))
    return densified(_array(sparse.values, dtype), *indices, shape=tensor.shape, fill=0)


def shaped(values: NDArray[Any], shape: Sequence[int] | None) -> NDArray[Any]:
    if shape and (
        len(shape) > 2
        or not 0 <= min(shape) <= max(shape) <= limits.BODY_BYTES
        or math.prod(shape) != values.size
    ):
        raise InputError(f"a tensor of {values.size} values cannot have the shape {[*shape[:9]]}")
    return values.reshape(shape or -1)


def densified(
    values: NDArray[Any],
    starts: NDArray[np.int64],
    columns: NDArray[np.int64],
    *,
    shape: Sequence[int],
    fill: int,
) -> NDArray[Any]:
    """Expand a tensor in compressed sparse row (CSR) form."""
    if not (
        len(shape) == 2
        and min(shape) > 0
        and len(starts) == shape[0] + 1
        and starts[0] == 0
        and (starts[1:] >= starts[:-1]).all()
        and starts[-1] == len(values) == len(columns)
        and ((columns >= 0) & (columns < shape[1])).all()
    ):
        raise InputError("a sparse tensor's indices do not fit its shape")
    limits.require_at_most("scores in one request", math.prod(shape), limits.SCORES)
    dense = np.full(shape, fill, values.dtype)
    dense[np.repeat(np.arange(shape[0]), np.diff(starts)), columns] = values
    return dense


def packed(values: ArrayLike, dtype: type[np.generic]) -> bytes:
    return np.asarray(values, dtype).tobytes()


def dense_tensor(values: NDArray[Any]) -> proto.Tensor:
    dtype = proto.DTYPE_INT64 if values.dtype.kind == "i" else proto.DTYPE_FLOAT32
    return proto.Tensor(dense=packed(values, _DTYPES[dtype]), dtype=dtype, shape=values.shape)


def loss_output(loss: float, logprobs: Sequence[Sequence[float]], shapes: Sequence[tuple[int, ...]]) -> bytes:
    """Write one record per datum, since the data in a record must agree on all dimensions but the first."""
    output = proto.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss})
    for values, shape in zip(logprobs, shapes, strict=True):
        data = packed(values, np.float32)
        tensor = proto.BatchedTensor(
            data=data,
            offsets=packed([0, len(data)], np.int64),
            dtype=proto.DTYPE_FLOAT32,
            trailing_shape=shape[1:],
        )
        output.loss_fn_outputs.add(fields={"logprobs": tensor}, num_datums=1)
    return output.SerializeToString()


def _array(data: bytes, dtype: type[np.generic]) -> NDArray[Any]:
    if len(data) % np.dtype(dtype).itemsize:
        raise InputError("a tensor's bytes are not a whole number of values")
    return np.frombuffer(data, dtype)
