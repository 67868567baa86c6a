"""The entries that only a converted model's state dict has: quantized tensors, their types, and packed pairs.

The checkpoint's reader leaves these as inert records, since it calls nothing that a file names.
"""

from typing import Any

import torch
from torch import Tensor

from bittrue.files import InputError
from bittrue.importer.checkpoint import unpickle

_DTYPES = {"torch.qint8": torch.qint8, "torch.quint8": torch.quint8, "torch.qint32": torch.qint32}


def _quantized_tensor(record: unpickle.Record) -> Tensor:
    storage, offset, shape, strides, (scheme, *parameters), *_ = record.args
    integers = unpickle.tensor_in(storage, offset, shape, strides).contiguous()
    if str(scheme) == "torch.per_tensor_affine":
        return torch._make_per_tensor_quantized_tensor(integers, *parameters)
    if str(scheme) == "torch.per_channel_affine":
        return torch._make_per_channel_quantized_tensor(integers, *parameters)
    raise InputError(f"it has a tensor that is quantized as {scheme}. Give the prepared model, or the float one.")


def _is_quantized_tensor(value: Any) -> bool:
    return isinstance(value, unpickle.Record) and str(value.maker) == "torch._utils._rebuild_qtensor"


def _is_quantized_entry(value: Any) -> bool:
    if isinstance(value, tuple):  # a linear layer's weight and bias
        return any(map(_is_quantized_tensor, value))
    return _is_quantized_tensor(value) or (isinstance(value, unpickle.Name) and str(value) in _DTYPES)


def _built(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_built, value))
    if isinstance(value, unpickle.Name):
        return _DTYPES[str(value)]
    return _quantized_tensor(value) if _is_quantized_tensor(value) else value


def take_quantized_entries(stored: dict[str, Any]) -> dict[str, Any]:
    """Remove those entries from the state dict, and return them as torch has them.

    The bias of a converted convolution that has none is among them, as None.
    """
    keys = [key for key, value in stored.items() if _is_quantized_entry(value)]
    if keys:
        keys += [key for key, value in stored.items() if value is None]
    return {key: _built(stored.pop(key)) for key in keys}
