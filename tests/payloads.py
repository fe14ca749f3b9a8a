"""Harmless stand-ins for payloads. The most that one could do is to create the file `marker`."""

import base64
import bz2
import gzip
import io
import json
import lzma
import pickle
import sqlite3
import struct
import tarfile
import warnings
import zipfile
import zlib
from contextlib import closing
from functools import partial
from pathlib import Path

import cloudpickle
import h5py
import msgpack
import numpy as np
import pyarrow
import pyarrow.parquet
import safetensors.numpy
import torch
import yaml
from onnx import ModelProto, TensorProto, helper
from stable_baselines3 import PPO
from support import Explosive
from torch import nn

SKRL = """
models:
  policy:
    class: GaussianMixin
    network: [{name: net, input: 'concatenate([STATES[:, :3], STATES["goal"]])', layers: [4]}]
    output: 2 * tanh(ACTIONS)
agent: {state_preprocessor: RunningStandardScaler, value_preprocessor: null, noise: 0.1}
"""
# The start of HDF5's description of a string type, for two ways to end a string.
PADDED = b"\x13\x01\x00\x00"
TERMINATED = b"\x13\x00\x00\x00"


def zipped(entries):
    """`entries` is a dictionary, or pairs if a name is to be repeated."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive, warnings.catch_warnings(action="ignore"):
        for name, data in entries.items() if isinstance(entries, dict) else entries:
            archive.writestr(name, data)
    return content.getvalue()


def tarred(entries, **links):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in entries.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, target in links.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return content.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "lzma": partial(lzma.compress, format=lzma.FORMAT_ALONE),
    "z": zlib.compress,
    "lz4": partial(pyarrow.compress, codec="lz4", asbytes=True),
    "zst": partial(pyarrow.compress, codec="zstd", asbytes=True),
}


def hdf5(items=(), **attributes):
    """An item is a value, or a value and its attributes."""
    with h5py.File(content := io.BytesIO(), "w") as file:
        file.attrs.update(attributes)
        for name, item in dict(items).items():
            file[name] = item[0] if isinstance(item, tuple) else item
            if isinstance(item, tuple):
                file[name].attrs.update(item[1])
    return content.getvalue()


def database(*cells, script=""):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(f"CREATE TABLE trials (value); {script}")
        connection.executemany("INSERT INTO trials VALUES (?)", [[cell] for cell in cells])
        connection.commit()
        return connection.serialize()


def with_metadata(**metadata):
    """The same strings in each format that can store some beside its weights."""
    model = ModelProto.FromString(onnx_model())
    helper.set_model_props(model, metadata)
    return {
        "safetensors": safetensors.numpy.save({"weight": np.ones(1)}, metadata),
        "onnx": model.SerializeToString(),
        "pt": written(torch.save, metadata),
        "h5": hdf5(**metadata),
        "npz": written(lambda file: np.savez(file, **metadata)),
        "db": database(*metadata.values()),
    }


def joblib_array(dtype, count, data, *, aligned=True):
    """The opcodes and bytes that joblib writes for one array."""
    fields = [text("subclass"), b"cnumpy\nndarray\n", text("shape"), b"K" + bytes([count]), b"\x85"]
    fields += [text("dtype"), pickle.dumps(np.dtype(dtype), 2)[2:-1]]
    if aligned:
        fields += [text("numpy_array_alignment_bytes"), b"K\x10"]
    return b"cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}(" + b"".join(fields) + b"ub" + data


def tflite(custom_operator):
    """A FlatBuffer with one custom operator: each table follows its vtable."""
    table = struct.pack("<4HiI", 8, 8, 0, 4, 8, 4)
    model = struct.pack("<I", 16) + b"TFL3" + table + struct.pack("<II", 1, 12)
    return model + table + struct.pack("<I", len(custom_operator)) + custom_operator


def unzipped(content):
    archive = zipfile.ZipFile(io.BytesIO(content))
    return {name: archive.read(name) for name in archive.namelist()}


def written(save, *arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        save(*arguments, content := io.BytesIO(), **options)
    return content.getvalue()


def edited(content, ending, old, new):
    """A zip with `old` replaced in the entries whose names have that ending."""
    entries = unzipped(content)
    changed = {n: d.replace(old, new) if n.endswith(ending) else d for n, d in entries.items()}
    assert changed != entries
    return zipped(changed)


class Calls:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def text(value):
    return b"X" + struct.pack("<I", len(value.encode())) + value.encode()


def onnx_model(*nodes, weights=None, functions=()):
    tensors = []
    if weights:
        tensors = [TensorProto(name="w", data_type=1, dims=[1], data_location=TensorProto.EXTERNAL)]
        tensors[0].external_data.add(key="location", value=weights)
    graph = helper.make_graph(nodes, "policy", [], [], tensors)
    return helper.make_model(graph, functions=functions).SerializeToString()


def sound_files():
    network = nn.Sequential(nn.Linear(3, 2), nn.GELU())
    model = PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [4]}, seed=0)
    batch = ({0: torch.export.Dim("batch")},)
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(network, (torch.zeros(2, 3),), dynamic_shapes=batch)
        script = torch.jit.script(network)
    return {
        "model.zip": written(model.save),
        "policy.pth": written(torch.save, network.state_dict()),
        "only-policy.pth": written(model.policy.save),
        "whole.pt": written(torch.save, network),
        "old.pt": written(torch.save, network.state_dict(), _use_new_zipfile_serialization=False),
        "script.pt": written(torch.jit.save, script),
        "program.pt2": written(torch.export.save, program),
        "model.onnx": onnx_model(helper.make_node("Relu", ["x"], ["y"])),
        "agent.yaml": SKRL.encode(),
        "infos.npz": written(lambda file: np.savez(file, a=np.array([{"b": np.ones(2)}]))),
        **{f"protocol-{n}.pkl": pickle.dumps({"a": np.ones(2), "b": b""}, n) for n in range(6)},
    }


def with_field(sound, **pickles):
    entries = unzipped(sound["model.zip"])
    fields = {k: {":serialized:": base64.b64encode(v).decode()} for k, v in pickles.items()}
    return zipped(entries | {"data": json.dumps(json.loads(entries["data"]) | fields)})


def schedule(source):
    return cloudpickle.dumps(eval(source, {"np": np, "__name__": "__main__"}))


def in_pickles(marker):
    bomb = Explosive(marker)
    raw, call = pickle.dumps(bomb, 2), b"(" + text(str(marker)) + text("w") + b"tR"
    dotted = text("torch._utils") + text("sys.modules") + b"\x93."
    computed = text("io") + b"cbuiltins\nstr\n" + text("open") + b"\x85R\x93" + call + b"."
    # Memo slot 1 is written a second time, under a spelling that pickletools reads as True.
    respelled = text("collections") + b"p1\n0" + text("io") + b"p01\n0g1\n" + text("deque")
    inner = torch.storage._load_from_bytes
    return {
        "protocol-0.pkl": pickle.dumps(bomb, 0),
        "protocol-5.pkl": pickle.dumps(bomb, 5),
        "inst.pkl": b"(V" + str(marker).encode() + b"\nVw\niio\nopen\n.",
        "discarded.pkl": raw[:-1] + b"0N.",
        "then-damaged.pkl": raw[:-1] + b"\xff",
        "trailing.pkl": pickle.dumps({}) + raw,
        "no-suffix": pickle.dumps(bomb, 0),
        "named-as-text.txt": raw,
        "unusual-function.pkl": pickle.dumps(Calls(Path.touch, marker)),
        "writes-with-numpy.pkl": pickle.dumps(Calls(np.savetxt, str(marker), [])),
        "dotted-name.pkl": b"\x80\x04" + dotted,
        "attribute-chain.pkl": pickle.dumps(Calls(getattr, Calls(Path, str(marker)), "touch")),
        "computed-name.pkl": b"\x80\x04" + computed,
        "respelled-memo.pkl": b"\x80\x04" + respelled + b"\x93.",
        "changes-a-class.pkl": b"\x80\x02ctorch.nn.modules.linear\nLinear\nN}Vbias\nNs\x86b.",
        "load-from-bytes.pkl": pickle.dumps(Calls(inner, raw)),
        "load-from-bytes-2.pkl": pickle.dumps(Calls(inner, written(torch.save, bomb)), 2),
        "load-later.pkl": pickle.dumps(partial(inner, b"N.")),
        "array-of-pointers.pkl": pickle.dumps(Calls(np.ndarray, (0,), "O", b"")),
        "array-class.pkl": pickle.dumps((np.ndarray, (0,), b"b")),
        "bundle.d3": pickle.dumps({"torch": written(torch.save, bomb), "config": "{}"}),
        "checkpoint.pt": written(torch.save, {"weight": bomb}),
        "checkpoint.pth.tar": written(torch.save, bomb, _use_new_zipfile_serialization=False),
        "objects.npy": written(lambda file: np.save(file, np.array([bomb]))),
        "objects.npz": written(lambda file: np.savez(file, mean=np.array([bomb]))),
        "after-an-array.joblib": joblib_array("f4", 1, b"\x01\xffdata") + raw,
        "array-of-objects.joblib": joblib_array("O", 1, raw) + b".",
        "array-as-opcodes.pkl": joblib_array("u1", len(raw), raw, aligned=False) + b".",
        "array-class-kept.pkl": pickle.dumps({"subclass": np.ndarray}),
        "jax-calls.pkl": b"cjax._src.array\n_reconstruct_array\n(cnumpy\nndarray\n)NNtR.",
        "replaces-attributes.pkl": b"cargparse\nNamespace\n)RN}V__dict__\n}s\x86b.",
        "torch-function.pkl": pickle.dumps(torch.from_file),
        "rllib-call.pkl": b"cray.rllib.algorithms.ppo.ppo\nPPO\n(}tR.",
        "rllib-writer.pkl": b"cray.rllib.offline.json_writer\nJsonWriter\n.",
        "rllib-setting.pkl": b"(cray.rllib.algorithms.ppo.ppo\nPPO\n}Vother\nVmine.Env\nst.",
        "settings.pkl": pickle.dumps({"algorithm": {"class_name": "mine:touch"}}),
        "lightning.ckpt": written(torch.save, {"hyper": {"_instantiator": "mine.touch"}}),
        "second-array.npy": written(lambda file: [np.save(file, a) for a in ([1], [bomb])]),
        "ends-as-zip.d3": pickle.dumps({"torch": raw, "config": zipped({"a.txt": "a"})}),
        "inner-pickle.txt": pickle.dumps([raw], 3)[2:],
        "record.npy": written(lambda file: np.save(file, np.array([(bomb,)], [("a", "O")]))),
    }


def in_zips(sound, marker):
    bomb, entries = Explosive(marker), unzipped(sound["model.zip"])
    raw, saved, name = pickle.dumps(bomb), written(torch.save, bomb), repr(str(marker))
    settings = json.loads(entries["data"])
    retargeted = Calls(cloudpickle.cloudpickle._function_setstate, nn.ReLU, ({}, {}))
    schedules = {
        "open": f"lambda _: open({name}, 'w')",
        "import": f"lambda _: __import__('pathlib').Path({name}).touch()",
        "numpy": f"lambda _: np.savetxt({name}, [])",
        "chain": "lambda _: float.__base__.__subclasses__()",
        "nested": f"lambda _: (lambda: open({name}, 'w'))()",
        "closure": f"(lambda f, *a: lambda _: f(*a))(open, {name}, 'w')",
        "default": f"lambda _, f=open, a={name}, b='w': f(a, b)",
        "module": "(lambda m: lambda _: m)(__import__('pathlib'))",
    }
    array = written(lambda file: np.save(file, np.array([bomb])))
    return {
        "array-as-tensor.npz": zipped(unzipped(sound["policy.pth"]) | {"archive/data/9": array}),
        "array-as-folder.npz": zipped(unzipped(sound["infos.npz"]) | {"b/": array}),
        "pickle-as-tensor.zip": zipped(entries | {"run/data/0": raw}),
        "field.zip": with_field(sound, lr_schedule=raw),
        "unknown-field.zip": with_field(sound, notes=raw),
        "optimizer.zip": zipped(entries | {"policy.optimizer.pth": saved}),
        "extra-entry.zip": zipped(entries | {"a/b/extra.pth": raw}),
        "poses-as-export.zip": zipped(entries | {"a/archive_format": "pt2", "x.pth": saved}),
        "duplicate-first.zip": zipped([("policy.pth", saved), *entries.items()]),
        "duplicate-last.zip": zipped([*entries.items(), ("policy.pth", saved)]),
        "after-a-picture.png": b"\x89PNG" + with_field(sound, lr_schedule=raw),
        "zip-in-zip.zip": zipped({"run/model.zip": with_field(sound, lr_schedule=raw)}),
        "environment.zip": zipped(entries | {"data": json.dumps(settings | {"env": "this:A-v0"})}),
        "retargeted.zip": with_field(sound, lr_schedule=pickle.dumps(retargeted)),
        **{
            f"schedule-{key}.zip": with_field(sound, lr_schedule=schedule(source))
            for key, source in schedules.items()
        },
    }


def in_programs(sound, marker):
    name, bomb = json.dumps(str(marker)), written(torch.save, Explosive(marker))
    linear, program = b"torch.linear(input, weight, bias)", sound["program.pt2"]
    script = partial(edited, sound["script.pt"], ".py", linear)
    graph = partial(edited, program, "model.json")
    entries = unzipped(program)
    root = next(iter(entries)).partition("/")[0]
    code = json.dumps(f"open({name}, 'w')").encode()
    pickled = unzipped(edited(program, "config.json", b'pickle": false', b'pickle": true'))
    custom = helper.make_node("PyOp", [], [], domain="ai.onnx.contrib")
    branch = helper.make_node("If", [], [], then_branch=helper.make_graph([custom], "b", [], []))
    function = helper.make_function("own", "F", [], [], [custom], [])
    return {
        "script-save.pt": script(f"torch.save(input, {name})".encode()),
        "script-reads.pt": script(f"ops.aten.from_file({name})".encode()),
        "script-custom.pt": script(b"ops.mine.touch(input)"),
        "script-pickle.pt": zipped(
            unzipped(sound["script.pt"]) | {"archive/data.pkl": pickle.dumps(Explosive(marker))}
        ),
        "export-inputs.pt2": zipped(entries | {f"{root}/data/sample_inputs/model.pt": bomb}),
        "export-weights.pt2": zipped(pickled | {f"{root}/data/weights/weight_0": bomb}),
        "export-compiled.pt2": zipped(entries | {f"{root}/data/aotinductor/model/a.so": b"empty"}),
        "export-target.pt2": graph(b"torch.ops.aten.linear.default", b"torch.save"),
        "export-size.pt2": graph(b'"Symbol(', code[:-1] + b" and Symbol("),
        "export-size-text.pt2": graph(b'"Symbol(', b"\"Max('open(1)') + Symbol("),
        "export-guard.pt2": graph(b'"guards_code": [', b'"guards_code": [' + code),
        "custom.onnx": onnx_model(custom),
        "custom-in-branch.onnx": onnx_model(branch),
        "custom-in-function.onnx": onnx_model(functions=[function]),
        "absolute.onnx": onnx_model(weights=str(marker)),
        "parent.onnx": onnx_model(weights="../marker"),
        "windows.onnx": onnx_model(weights="..\\marker"),
    }


def in_settings(marker):
    name, zoo = json.dumps(str(marker)), "n_timesteps: 1\n"
    files = {
        "tag.yml": f"a: !!python/object/apply:io.open [{name}, w]",
        "prefix.yaml": f"%TAG !p! tag:yaml.org,2002:python/\n---\n!p!object/apply:open [{name}]",
        "second-document.yml": "a: 1\n---\n!!python/name:io.open ''",
        "tag.txt": f"a: !!python/object/apply:io.open [{name}, w]",
        "hydra.yaml": f"_target_: io.open\nfile: {name}",
        "handler.yaml": f"a: {{class: logging.FileHandler, formatter: a, filename: {name}}}",
        "array-class.yaml": yaml.dump([np.zeros(1), np.ndarray]),
        "hydra-module.yaml": "_target_: mine",
        "hydra-alias.yaml": "name: &a mine.touch\nmodel: {_target_: *a}",
        "symmetry.yaml": "algorithm: {symmetry_cfg: {data_augmentation_func: 'mine:flip'}}",
        "symmetry.json": '{"symmetry_cfg": {"data_augmentation_func": "mine.flip"}}',
        "any-key.yaml": "a: [{b: os.mkdir}]",
        "any-class.toml": "a = 'mine.Marker'",
        "as-a-key.json": '{"a": {"mine.Marker": {}}}',
        "environment.ini": "[train]\nenv = mine:Marker-v0",
        "logging.conf": f"[handler_a]\nargs = (open({name}, 'w'),)",
        "second-line.jsonl": '{}\n{"entry_point": "mine:Env"}',
        "no-suffix-json": '{"auto_map": {"AutoModel": "mine--modeling"}}',
        "minari.json": json.dumps({"env_spec": json.dumps({"entry_point": "mine:Env"})}),
        "MLmodel": "flavors: {python_function: {loader_module: mine}}",
        "lerobot-class.json": '{"steps": [{"class": "builtins.print", "config": {}}]}',
        "lerobot-step.json": '{"steps": [{"registry_name": "action_tokenizer_processor"}]}',
        "lerobot-policy.json": '{"type": "sac", "vision_encoder_name": "some/encoder"}',
        "remote-code.json": '{"a": {"trust_remote_code": "false"}}',
        "hubconf.py": f"open({name}, 'w')",
        "evaluated.yml": zoo + f"policy_kwargs: dict(a=open({name}, 'w'))",
        "evaluated-pair.yml": f"- [n_timesteps, 1]\n- - normalize\n  - open({name}, 'w')",
        "rsl-rl.yaml": f"policy:\n  class_name: open({name}, 'w')",
        "rsl-rl-import.yaml": "actor:\n  class_name: pathlib:Path",
        "skrl-class.yaml": "agent:\n  state_preprocessor: open",
        "skrl-output.yaml": f"models:\n  policy:\n    output: open({name}, 'w')",
        "wrapper.yml": zoo + f"env_wrapper:\n- io.open: {{file: {name}}}",
    }
    return {key: content.encode() for key, content in files.items()}


def in_containers(sound, marker):
    bomb = Explosive(marker)
    raw = pickle.dumps(bomb, 0)
    old = written(torch.save, bomb, _use_new_zipfile_serialization=False)
    padded = zlib.compress(raw + bytes(range(256)) * 64, 0).replace(b"x\x01", b"x\x9c", 1)
    lambda_layer = '{"class_name": "Lambda", "config": {}}'
    pickled_column = pyarrow.field("a", "int8", metadata={"a": "arrow.py_extension_type"})
    table = pyarrow.table([[1]], schema=pyarrow.schema([pickled_column]))
    return {
        **{f"{key}.dat": compress(raw) for key, compress in COMPRESSORS.items()},
        "poses-as-table.csv.gz": gzip.compress(raw),
        "second-stream.gz": gzip.compress(raw[:5]) + gzip.compress(raw[5:]),
        "damaged-later.z": padded[:-4] + b"0000",
        "poses-as-weights.onnx.data": zlib.compress(raw),
        "old-checkpoint.zip": zipped({"checkpoint": old}),
        "hubconf.zip": zipped({"repository/hubconf.py": "pass"}),
        "also-a-tar.pt": tarred({"N.": raw}),
        "oldest-torch.tar": tarred({"storages": b"I0\n." + raw}),
        "after-the-end.tar": tarred({"a.txt": b"a"}) + tarred({"b.pkl": raw}),
        "linked.tar": tarred({"a.txt": b"_target_: mine"}, **{"config.yaml": "a.txt"}),
        "nested.tgz": gzip.compress(tarred({"a.zip": zipped({"b.xz": lzma.compress(raw)})})),
        "objects.msgpack": msgpack.packb({"a": {"kind": "O", "data": raw}}),
        "lambda.keras": zipped({"config.json": lambda_layer}),
        "lambda.h5": hdf5(model_config=lambda_layer),
        "attribute.h5": hdf5(pandas_type=np.bytes_(raw)),
        "tianshou.h5": hdf5({"a": (np.frombuffer(raw, "i1"), {"__data_type__": "list"})}),
        "zero-terminated.h5": hdf5(a=np.bytes_(pickle.dumps(bomb, 2))).replace(PADDED, TERMINATED),
        "link.h5": hdf5({"a": h5py.ExternalLink(str(marker), "/")}),
        "custom.tflite": tflite(b"FlexWriteFile"),
        "pickled-column.parquet": written(pyarrow.parquet.write_table, table),
    }


def in_stored_strings(marker):
    raw, name = pickle.dumps(Explosive(marker)), json.dumps(str(marker))
    settings = {
        "json": json.dumps({"model": {"_target_": "io.open", "file": str(marker)}}),
        "yaml": f"model:\n  _target_: io.open\n  file: {name}",
        "tag": f"!!python/object/apply:io.open [{name}, w]",
        "remote": '{"model": {"trust_remote_code": true}}',
    }
    array = written(lambda file: np.save(file, np.array([Explosive(marker)])))
    shard = {"configuration": {"chunk_shape": [1], "codecs": [{"name": "numcodecs.pickle"}]}}
    adapter = {"parent_library": "mine", "base_model_class": "Model"}
    return {
        **{
            f"{kind}-metadata.{suffix}": content
            for kind, config in settings.items()
            for suffix, content in with_metadata(config=config).items()
        },
        "plain-metadata.safetensors": with_metadata(_target_="mine")["safetensors"],
        "yaml-in-json.json": json.dumps({"config": settings["yaml"]}).encode(),
        "remote-code.pkl": pickle.dumps({"trust_remote_code": True}),
        "evaluated.pkl": pickle.dumps({"policy": {"class_name": f"torch.save(0, {name})"}}),
        "array-in-bytes.pkl": pickle.dumps({"observation": array}),
        "other-method.pkl": pickle.dumps(Calls(getattr, nn.ReLU(), "register_forward_hook")),
        "cell.db": database(1.0, raw),
        "checkpoint-cell.db": database(written(torch.save, Explosive(marker))),
        "codec.zarr.zip": zipped({".zarray": '{"zarr_format": 2, "filters": [{"id": "pickle"}]}'}),
        "chunk.zarr.zip": zipped({".zarray": '{"zarr_format": 2}', "0": raw}),
        "shard.json": json.dumps({"zarr_format": 3, "codecs": [shard]}).encode(),
        "adapter.json": json.dumps({"auto_mapping": adapter}).encode(),
        "pickle.tfrecord": raw,
    }


def findings(sound, marker):
    return {
        **in_pickles(marker),
        **in_zips(sound, marker),
        **in_programs(sound, marker),
        **in_settings(marker),
        **in_containers(sound, marker),
        **in_stored_strings(marker),
    }


def inconclusive(sound, marker):
    """Stand-ins that cannot be checked, and damaged files."""
    raw, name = pickle.dumps(Explosive(marker), 2), json.dumps(str(marker))
    script = partial(edited, sound["script.pt"], ".py", b"torch.linear(input, weight, bias)")
    graph = partial(edited, sound["program.pt2"], "model.json")
    plain = zipped(unzipped(sound["policy.pth"]))
    return {
        "two-listings.pt": zipped(unzipped(written(torch.save, Explosive(marker))))[:-22] + plain,
        "hexadecimal.pkl": b"I0x1\n0" + raw,
        "hexadecimal.txt": b"I0x1\n0" + pickle.dumps(Explosive(marker), 0),
        "leaves-its-frame.pkl": b"\x80\x04\x95" + struct.pack("<Q", 2) + text("abc") + b".",
        "extension.pkl": b"\x80\x02\x82\x01.",
        "script-method.pt": script(f"input.save({name})".encode()),
        "script-alias.pt": script(f"(lambda t: t)(torch).save(input, {name})".encode()),
        "export-name.pt2": graph(b'["input"]', b'["input=print()"]'),
        "export-container.pt2": graph(b"builtins.dict", b"collections.defaultdict"),
        "schedule-text.zip": with_field(sound, lr_schedule=schedule(f"lambda _: {name}")),
        "missing-weights.onnx": onnx_model(weights="weights.data"),
        "config.yml": b"!!python/object/apply:collections.OrderedDict [[{normalize: 0, 1+1: 0}]]",
        "unknown-path.yaml": b"other: mine.touch",
        "unknown-entry.yaml": b"other: mine:touch",
        "interpolated.yaml": b"func: ${a}.${b}",
        "packages.yaml": b"gym_packages: [mine]",
        "lambda.yaml": b"func: 'lambda x: x'",
        "unknown-step.json": b'{"steps": [{"registry_name": "plugin_step"}]}',
        "with-comment.json": b'# YAML reads this\n{"_target_": "mine"}',
        "train.py": b"pass",
        "run": b"#!/bin/sh",
        "logging.ini": b"[handlers]\nkeys = a\n[handler_a]\nclass = FileHandler",
        "settings.gin": b"import mine",
        "unknown.dat": bytes(range(256)),
        "unknown-then-zip": bytes(range(256)) + zipped({"a.txt": "a"}),
        "saved_model.pb": sound["model.onnx"],
        "unknown.zip": zipped({"a": bytes(range(256))}),
        "code.tar": tarred({"setup.py": b"pass"}),
        "outside.tar": tarred({"../a.txt": b"a"}),
        "link-outside.tar": tarred({}, a=str(marker)),
        "computed-string.pkl": pickle.dumps(Calls(str, b"mine:Env", "ascii")),
        "forged-dtype.joblib": joblib_array("f4", 1, b"\0data.").replace(b"K\x00t", b"K\x01t"),
        "skrl-name.yaml": b"models: {policy: {network: [{name: 'a=touch();b'}]}}",
        "own-layer.keras": zipped({"config.json": '{"class_name": "Mine", "config": {}}'}),
        "view.db": database(script="CREATE VIEW built AS SELECT 1"),
        "generated.db": database(script="CREATE TABLE built (a, b AS (a || a))"),
        "recording.db3": database(script="CREATE TABLE topics (a); CREATE TABLE messages (a)"),
        "recording.bag": b"#ROSBAG V2.0\n\0",
        "own-codec.zip": zipped({".zarray": '{"zarr_format": 2, "compressor": {"id": "mine"}}'}),
        "stray-chunk.zip": zipped({"a/.zarray": '{"zarr_format": 2}', "b/0": bytes(range(256))}),
        "plugin.sdf": b'<sdf><plugin filename="libmine.so"/></sdf>',
        "compressed.pkl.gz": b"\x1f\x8b",
        "pointer.zip": b"version https://git-lfs.github.com/spec/v1\n",
        "empty.pt": b"",
        "text.safetensors": b"not a model",
        "text.npz": b"not an archive",
        "model.tflite": b"\0\0\0\0TFL3",
        **{f"cut-{key}": data[: min(len(data) // 2, 60)] for key, data in sound.items()},
    }
