"""The declared type of each value in an ONNX model.

Our tensors are float32, int64 or bool whatever the model declares. The declared type matters where
arithmetic wraps around, and where it sets the range of a quantised tensor.
"""

from rlaudit.policies.formats.onnx_plan import Call
from rlaudit.policies.formats.onnx_quantization import INT8, UINT8

_FLOAT, _INT32 = 1, 6
_NARROW_INTEGERS = (UINT8, INT8, 4, 5)
"""ONNX's type codes for uint8, int8, uint16 and int16."""
_CAN_OVERFLOW = (
    *("Abs", "Add", "Div", "Gemm", "MatMul", "Mul", "Neg", "Pow", "ReduceProd", "ReduceSum", "Sub"),
)
_KEEPING_THE_TYPE = (
    *_CAN_OVERFLOW,
    *("Clip", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Max", "MaxPool", "Min", "Mod", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape"),
    *("ScatterND", "Sign", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"),
)
"""Operators on integers whose results have the type of their first input."""


class DeclaredTypes:
    """The ONNX type code of each input and weight, and of the integers computed from them."""

    def __init__(self) -> None:
        self.by_name: dict[str, int] = {}

    def explicit(self, call: Call) -> list[Call]:
        """Record the result type of `call`, and add the explicit casts that it needs."""
        types, output = self.by_name, call.outputs[0]
        if call.op == "CastLike" and call.inputs[1] in types:
            attributes = call.attributes | {"to": types[call.inputs[1]]}
            call = Call(op="Cast", inputs=call.inputs[:1], outputs=[output], attributes=attributes)
        if call.op == "QuantizeLinear":
            zero_point = [*call.inputs, ""][2]
            kind = types[zero_point] if zero_point else call.attributes.get("output_dtype") or UINT8
            call = call.model_copy(update={"attributes": call.attributes | {"output_dtype": kind}})
        types |= self._of_results(call)
        kind = types.get(output)
        # A quantised tensor is held in float32, so its quotient is not yet an integer.
        truncates = call.op == "Div" and kind == _INT32
        if not (truncates or (call.op in _CAN_OVERFLOW and kind in _NARROW_INTEGERS)):
            return [call]
        wide = f"\0{output}\0wide"
        cast = Call(op="Cast", inputs=[wide], outputs=[output], attributes={"to": kind})
        return [call.model_copy(update={"outputs": [wide]}), cast]

    def _of_results(self, call: Call) -> dict[str, int]:
        match call.op:
            case "Cast":
                return {call.outputs[0]: call.attributes["to"]}
            case "QuantizeLinear":
                return {call.outputs[0]: call.attributes["output_dtype"]}
            case "DynamicQuantizeLinear":
                return dict(zip(call.outputs, (UINT8, _FLOAT, UINT8), strict=False))
            case "ConvInteger" | "MatMulInteger":
                return {call.outputs[0]: _INT32}
            case "Where" if call.inputs[1] in self.by_name:
                return {call.outputs[0]: self.by_name[call.inputs[1]]}
            case op if op in _KEEPING_THE_TYPE and call.inputs[0] in self.by_name:
                return dict.fromkeys(call.outputs, self.by_name[call.inputs[0]])
        return {}
