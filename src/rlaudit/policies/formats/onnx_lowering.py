"""Rewriting quantised ONNX operators as: dequantise, compute in floating point, quantise.

Each layer of a quantised model thereby gets the weights and the bias of its floating-point
original, up to rounding, so that `lineage` can compare the two.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from rlaudit.policies.formats.onnx_plan import Call

_CONTRIB = "com.microsoft."
"""The domain of ONNX Runtime's own operators."""
_ONE_OR_TWO_INPUTS = (
    *("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax"),
)
_FLOAT_OPERATORS = {
    **{f"{_CONTRIB}QLinear{op}": op for op in (*_ONE_OR_TWO_INPUTS, "Concat", "Where")},
    f"{_CONTRIB}QGemm": "Gemm",
    "QLinearConv": "Conv",
    "QLinearMatMul": "MatMul",
}
_ALIASES = {f"{_CONTRIB}{op}": op for op in ("QuantizeLinear", "DequantizeLinear")}
LOWERED_OPERATORS = (*_FLOAT_OPERATORS, *_ALIASES)


def lowered(call: Call, producers: Mapping[str, Call], values: Mapping[str, Tensor]) -> list[Call]:
    """The calls that replace `call`, which is most often `call` itself.

    Args:
        call: An operator of the model.
        producers: The call behind each earlier value that depends on the observation.
        values: Every earlier value.
    """
    if call.op in _ALIASES:
        return [call.model_copy(update={"op": _ALIASES[call.op]})]
    if call.op in _FLOAT_OPERATORS:
        return _static_operator(call)
    if call.op == "Mul":
        return _dynamic_layer(call, producers, values) or [call]
    if call.op == "Add":
        return _with_bias(call, producers, values) or [call]
    return [call]


class _Calls:
    """The calls that replace one call. Their values get names that no model uses."""

    def __init__(self, original: Call) -> None:
        self._original = original
        self._calls: list[Call] = []

    def add(self, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = f"\0{self._original.outputs[0]}\0{len(self._calls)}"
        self._calls.append(Call(op=op, inputs=list(inputs), outputs=[name], attributes=attributes))
        return name

    def dequantize(self, inputs: Sequence[str], axis: int = 1) -> str:
        """`inputs` are a quantised tensor, its scale and its zero point."""
        return self.add("DequantizeLinear", inputs, axis=axis)

    def finished(self) -> list[Call]:
        last = self._calls[-1].model_copy(update={"outputs": self._original.outputs})
        return [*self._calls[:-1], last]


def _static_operator(call: Call) -> list[Call]:
    """An operator of the QOperator format. Each tensor comes with its scale and zero point."""
    op = _FLOAT_OPERATORS[call.op]
    attributes = dict(call.attributes)
    calls = _Calls(call)
    if attributes.pop("channels_last", 0):
        raise ValueError("its channels come last")
    names = [*call.inputs, *[""] * 9]  # optional inputs at the end may be left out
    if op == "Concat":
        output = names[:2]
        inputs = [calls.dequantize(names[i : i + 3]) for i in range(2, len(call.inputs), 3)]
    elif op == "Where":
        output = names[7:9]
        inputs = [names[0], calls.dequantize(names[1:4]), calls.dequantize(names[4:7])]
    elif op in ("Add", "Mul"):
        output = names[6:8]
        inputs = [calls.dequantize(names[:3]), calls.dequantize(names[3:6])]
    elif op in ("Conv", "Gemm", "MatMul"):
        bias, output = (names[6], names[7:9]) if op == "Gemm" else (names[8], names[6:8])
        units_first = op == "Conv" or attributes.get("transB")
        weight = calls.dequantize(names[3:6], axis=0 if units_first else -1)
        inputs = [calls.dequantize(names[:3], axis=-2), weight]
        if bias:
            scale = calls.add("Mul", [names[1], names[4]])
            inputs.append(calls.dequantize([bias, scale], axis=-1))
        if op == "Gemm":
            attributes["beta"] = attributes.get("alpha", 1)  # QGemm scales its bias too
    else:
        output = names[3:5]
        inputs = [calls.dequantize(names[:3])]
    result = calls.add(op, inputs, **attributes)
    if any(output):
        if not all(output):
            raise ValueError("its output has no zero point")
        calls.add("QuantizeLinear", [result, *output])
    return calls.finished()


def _dynamic_layer(
    call: Call, producers: Mapping[str, Call], values: Mapping[str, Tensor]
) -> list[Call] | None:
    """Dynamic quantisation writes a layer as Cast(MatMulInteger(x, w)) * (x_scale * w_scale)."""
    cast, scales = (producers.get(name) for name in call.inputs)
    if not (cast and scales and (cast.op, scales.op) == ("Cast", "Mul")):
        return None
    product = producers.get(cast.inputs[0])
    if not product or product.op not in ("ConvInteger", "MatMulInteger"):
        return None
    x, weight, x_zero_point, weight_zero_point = [*product.inputs, "", ""][:4]
    x_scale, weight_scale = scales.inputs
    dense = product.op == "MatMulInteger"
    per_unit = dense and values[weight_scale].shape == values[weight].shape[-1:]
    if values[x_scale].ndim or not (per_unit or values[weight_scale].numel() == 1):
        return None
    calls = _Calls(call)
    inputs = [
        calls.dequantize([x, x_scale, x_zero_point], axis=-2),
        calls.dequantize([weight, weight_scale, weight_zero_point], axis=-1 if dense else 0),
    ]
    calls.add(product.op.removesuffix("Integer"), inputs, **product.attributes, dynamic=True)
    return calls.finished()


def _with_bias(
    call: Call, producers: Mapping[str, Call], values: Mapping[str, Tensor]
) -> list[Call] | None:
    """A dynamically quantised convolution has its bias in a separate Add."""
    convolved, bias = call.inputs
    layer = producers.get(convolved)
    if not (layer and layer.op == "Conv" and layer.attributes.get("dynamic")) or bias in producers:
        return None
    shape = values[convolved].shape
    if len(layer.inputs) > 2 or values[bias].shape != (1, shape[1], *[1] * (len(shape) - 2)):
        return None
    calls = _Calls(call)
    axes = [0, *range(2, len(shape))]
    calls.add("Conv", [*layer.inputs, calls.add("Squeeze", [bias], axes=axes)], **layer.attributes)
    return calls.finished()
