"""ONNX's quantisation operators, in PyTorch.

A quantised tensor is held as integer values in float32, so that gradients pass through it. The
operators follow the ONNX specification, in which sums of products never saturate.
"""

from functools import partial

import torch
from torch import Tensor

from rlaudit.policies.formats.onnx_operators import OPERATORS, Attributes, Operator, recurrent

UINT8 = 2
"""ONNX's type code for uint8, the default type of a quantised tensor."""
INT8 = 3
_RANGES = {
    UINT8: (0, 255),
    INT8: (-128, 127),
    4: (0, 65535),
    5: (-32768, 32767),
    21: (0, 15),
    22: (-8, 7),
}
"""The limits of uint8, int8, uint16, int16, uint4 and int4, by their ONNX type codes."""


def _along_axis(a: Attributes, x: Tensor, parameter: Tensor) -> Tensor:
    """Broadcast a per-tensor, per-channel or per-block scale or zero point against `x`."""
    axis, block = a.get("axis", 1), a.get("block_size", 0)
    if parameter.numel() == 1:
        return parameter.float().reshape(())
    if block:
        blocks = torch.arange(x.shape[axis]) // block
        return parameter.float().index_select(axis, blocks)
    return parameter.float().reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim))


def _quantize(a: Attributes, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    if a["output_dtype"] not in _RANGES:
        raise ValueError("only quantisation to integers of 4, 8 or 16 bits is read")
    steps = (x / _along_axis(a, x, scale)).round()
    if zero_point is not None:
        steps = steps + _along_axis(a, x, zero_point)
    return steps.clamp(*_RANGES[a["output_dtype"]])


def _dequantize(
    a: Attributes, x: Tensor, scale: Tensor, zero_point: Tensor | None = None
) -> Tensor:
    return _centred(a, x, zero_point) * _along_axis(a, x, scale)


def _centred(a: Attributes, x: Tensor, zero_point: Tensor | None) -> Tensor:
    return x.float() if zero_point is None else x.float() - _along_axis(a, x, zero_point)


def _quantize_dynamically(a: Attributes, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """To uint8, over the range of this one observation's values."""
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = torch.where(high == low, 1.0, (high - low) / 255)
    zero_point = (-low / scale).clamp(0, 255).round()
    return _quantize({"output_dtype": UINT8}, x, scale, zero_point), scale, zero_point


def _on_integers(
    op: str,
    axes: tuple[int, int],
    a: Attributes,
    x: Tensor,
    weight: Tensor,
    x_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """`op` on two quantised tensors, whose zero points may differ along these `axes`."""
    x = _centred({"axis": axes[0]}, x, x_zero_point)
    return OPERATORS[op](a, x, _centred({"axis": axes[1]}, weight, weight_zero_point))


def _dynamic_lstm(
    a: Attributes, x: Tensor, weight: Tensor, recurrent_weight: Tensor, *more: Tensor
) -> tuple[Tensor, ...]:
    """ONNX Runtime's LSTM, which quantises its whole input once, and its memory at each step."""

    def rounded(values: Tensor) -> Tensor:
        return _dequantize({}, *_quantize_dynamically({}, values))

    *lstm_inputs, weight_scale, weight_zero_point, recurrent_scale, recurrent_zero_point = more
    weight = _dequantize({"axis": -1}, weight, weight_scale, weight_zero_point).mT
    recurrent_weight = _dequantize(
        {"axis": -1}, recurrent_weight, recurrent_scale, recurrent_zero_point
    ).mT
    return recurrent(
        "LSTM", a, rounded(x), weight, recurrent_weight, *lstm_inputs, read_memory=rounded
    )


QUANTIZATION_OPERATORS: dict[str, Operator] = {
    "ConvInteger": partial(_on_integers, "Conv", (1, 0)),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": partial(_on_integers, "MatMul", (-2, -1)),
    "QuantizeLinear": _quantize,
    "com.microsoft.DynamicQuantizeLSTM": _dynamic_lstm,
}
