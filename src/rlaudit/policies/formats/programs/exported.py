"""A `torch.export` program: a list of operators in JSON, and the tensors that they use."""

import math
import zipfile
from typing import Any

import torch
from torch import Tensor

from rlaudit.policies.formats.programs.operators import DTYPES, unknown
from rlaudit.policies.formats.programs.running import Run, SavedProgram
from rlaudit.policies.formats.tensors import (
    MAX_BYTES,
    ScriptObject,
    load_saved,
    read_entry,
    to_float32,
    too_large,
)
from rlaudit.policies.graph.budget import Budget
from rlaudit.policies.graph.translation import UnsupportedError
from rlaudit.storage.pickles import parse_json

_MAX_JSON = 2**26
_KEYWORD_ARGUMENT_KIND = 2
_LITERAL_KINDS = ("int", "ints", "bool", "bools", "string", "strings")
_NUMBER_OPERATORS = ("add", "sub", "mul", "floordiv", "eq", "ne", "lt", "le", "gt", "ge")
_ASSERTIONS = ("_assert_scalar", "sym_constrain_range_for_size")


def exported_program(archive: zipfile.ZipFile, folder: str, name: str) -> SavedProgram:
    entries = archive.namelist()
    models = [x for x in entries if x.startswith(f"{folder}/models/") and x.endswith(".json")]
    # Before PyTorch 2.8 the program lay at the top, beside two files of `torch.save`.
    (entry,) = models or ["serialized_exported_program.json"]
    module = parse_json(read_entry(archive, entry, _MAX_JSON))["graph_module"]
    graph, specs = module["graph"], module["signature"]
    stored = ScriptObject("weights", _stored_tensors(archive, folder, name))

    inputs: dict[str, Tensor | None] = {}
    attributes = {}
    for kind, spec in map(_tagged, specs["input_specs"]):
        if kind == "user_input" and "as_tensor" in spec["arg"]:
            key = spec["arg"]["as_tensor"]["name"]
            inputs[key] = _example(graph["tensor_values"][key])
        elif kind in ("parameter", "buffer", "tensor_constant"):
            attributes[spec["arg"]["name"]] = spec[f"{kind}_name"]
        elif kind not in ("user_input", "constant_input"):
            raise UnsupportedError("takes something that is not a tensor")

    def forward(run: Run, given: dict[str, Tensor]) -> dict[str, Tensor]:
        values = given | {key: run.read(stored, x) for key, x in attributes.items()}
        _run_graph(graph, values, run)
        outputs: dict[str, Tensor] = {}
        for kind, spec in map(_tagged, specs["output_specs"]):
            if kind == "buffer_mutation":
                run.write(stored, spec["buffer_name"], values[spec["arg"]["name"]])
            elif kind == "user_output" and "as_tensor" in spec["arg"]:
                outputs[str(len(outputs))] = _argument(spec["arg"], values)
        return outputs

    return SavedProgram(inputs, forward)


def tensor_records(archive: zipfile.ZipFile, folder: str) -> dict[str, tuple[str, Any]]:
    """Each tensor's archive entry and metadata, by name. It is empty before PyTorch 2.9."""
    records = {}
    for entry in archive.namelist():
        if entry.startswith(f"{folder}/data/") and entry.endswith("_config.json"):
            for key, x in parse_json(read_entry(archive, entry, _MAX_JSON))["config"].items():
                if x["use_pickle"]:
                    raise UnsupportedError("holds a pickled object among its weights")
                records[key] = f"{entry.rpartition('/')[0]}/{x['path_name']}", x["tensor_meta"]
    return records


def dtype_of(meta: Any) -> torch.dtype:
    """The export schema's type codes are TorchScript's plus 1, except for bfloat16."""
    return torch.bfloat16 if meta["dtype"] == 13 else DTYPES[meta["dtype"] - 1]


def _stored_tensors(archive: zipfile.ZipFile, folder: str, name: str) -> dict[str, Any]:
    tensors = {}
    storages: dict[str, Tensor] = {}
    size = 0
    for key, (entry, meta) in tensor_records(archive, folder).items():
        shape, strides = ([n["as_int"] for n in meta[part]] for part in ("sizes", "strides"))
        if (size := size + 4 * abs(math.prod(map(int, shape[:64])))) > MAX_BYTES:
            raise too_large(name)
        if entry not in storages:
            content = bytearray(read_entry(archive, entry))
            flat = torch.frombuffer(content, dtype=dtype_of(meta)) if content else torch.zeros(0)
            storages[entry] = to_float32(flat)
        tensors[key] = storages[entry].as_strided(shape, strides, meta["storage_offset"]["as_int"])
    for entry in archive.namelist():
        is_legacy = entry in ("serialized_state_dict.pt", "serialized_constants.pt")
        if is_legacy or entry in (
            f"{folder}/data/weights/model.pt",
            f"{folder}/data/constants/model.pt",
        ):
            saved = load_saved(file, name) if (file := read_entry(archive, entry)) else {}
            tensors |= {key: to_float32(tensor) for key, tensor in saved.items()}
    return tensors


def _example(meta: Any) -> Tensor:
    """An example input with a batch of 1. Other dynamic dimensions keep their size at export."""
    shape = []
    batched = False
    for size in meta["sizes"][:8]:
        is_dynamic = "as_int" not in size
        shape.append(int((size["as_expr"]["hint"] if is_dynamic else size)["as_int"]))
        if is_dynamic and not batched:
            shape[-1] = 1
            batched = True
    Budget().spend(math.prod(shape))
    return to_float32(torch.zeros((), dtype=dtype_of(meta))).expand(shape)


def _tagged(union: dict[str, Any]) -> tuple[str, Any]:
    ((tag, value),) = union.items()
    return tag, value


def _run_graph(graph: Any, values: dict[str, Any], run: Run) -> None:
    for node in graph["nodes"]:
        run.meter.step(1 + len(node["inputs"]))
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for given in node["inputs"]:
            value = _argument(given["arg"], values)
            if kwargs or _is_keyword(given, len(args), node["target"]):
                kwargs[given["name"]] = value
            else:
                args.append(value)
        result = _call(node["target"], args, kwargs, run)
        several = len(node["outputs"]) > 1 or isinstance(result, tuple)
        for output, value in zip(node["outputs"], result if several else [result], strict=False):
            tag, named = _tagged(output)
            if tag == "as_tensors":
                values |= {x["name"]: part for x, part in zip(named, value, strict=True)}
            elif tag != "as_none":
                values[named.get("name") or named["as_name"]] = value


def _is_keyword(given: dict[str, Any], position: int, target: str) -> bool:
    """Whether an argument is a keyword. Older programs do not say, and omit default arguments."""
    if given.get("kind") is not None:
        return bool(given["kind"] == _KEYWORD_ARGUMENT_KIND)
    match target.split("."):
        case ["torch", "ops", "aten", name, overload] if hasattr(torch.ops.aten, name):
            schema = getattr(getattr(torch.ops.aten, name), overload)._schema
            expected = schema.arguments[position]
            return bool(expected.kwarg_only or expected.name != given["name"])
    return False


def _call(target: str, args: list[Any], kwargs: dict[str, Any], run: Run) -> Any:
    match target.split("."):
        case ["torch", "ops", "aten", name, _]:
            return None if name in _ASSERTIONS else run.operators.call(name, args, kwargs)
        case ["_operator", name] if name in _NUMBER_OPERATORS:
            return run.operators.call(name, args, kwargs)
        case ["torch", "ops", "higher_order", "wrap_with_set_grad_enabled"]:
            _, graph, *operands = args
            names = (_tagged(x)[1] for x in graph["inputs"])
            keys = (x.get("name") or x["as_name"] for x in names)
            values = dict(zip(keys, operands, strict=True))
            _run_graph(graph, values, run)
            return tuple(_argument(x, values) for x in graph["outputs"])
    raise unknown(target.removeprefix("torch.ops."))


def _argument(union: dict[str, Any], values: dict[str, Any]) -> Any:
    tag, value = _tagged(union)
    match tag.removeprefix("as_"):
        case "float":
            return float(value)  # infinity is written as text
        case "floats":
            return [float(x) for x in value]
        case kind if kind in _LITERAL_KINDS:
            return value
        case "tensor":
            return values[value["name"]]
        case "name":
            return values[value]
        case "tensors":
            return [values[x["name"]] for x in value]
        case "sym_int" | "sym_bool" | "sym_float" | "optional_tensor":
            return _argument(value, values)
        case "sym_ints" | "optional_tensors":
            return [_argument(x, values) for x in value]
        case "scalar_type":
            return dtype_of({"dtype": value})
        case "graph":
            return value["graph"]
        case "none" | "device" | "layout" | "memory_format":
            return None
    raise ValueError(f"an argument is of the kind {tag}")
