"""Formats that rlaudit recognises but does not read, each with advice on converting it."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import h5py

from rlaudit.core.errors import InputError
from rlaudit.core.shell import quote
from rlaudit.policies.formats.tensors import open_zip
from rlaudit.storage.files import first_bytes

_SEARCHED_BYTES = 2**16
"""How much of a pickle's start is searched for the names that identify its library."""


@dataclass(frozen=True)
class Unsupported:
    name: str
    advice: str
    """How to convert it. `{path}` stands for the file, quoted for the shell."""

    def error(self, path: Path) -> InputError:
        advice = self.advice.format(path=quote(path))
        return InputError(
            f"{path} is {self.name}, which rlaudit does not read as a policy. {advice}"
        )


KERAS = Unsupported(
    "a Keras file",
    "Load it into your model, and export ONNX: model.export('policy.onnx', format='onnx') in "
    "Keras 3, or tf2onnx.convert.from_keras(model, output_path='policy.onnx') in Keras 2.",
)
SAVED_MODEL = Unsupported(
    "a TensorFlow SavedModel",
    "Convert it to ONNX: python -m tf2onnx.convert --saved-model {path} --output policy.onnx",
)
TFLITE = Unsupported(
    "a TensorFlow Lite (TFLite) model",
    "Convert it to ONNX: python -m tf2onnx.convert --tflite {path} --output policy.onnx",
)
RLLIB = Unsupported(
    "an RLlib checkpoint",
    "If you trust it, restore it in RLlib and export ONNX: call torch.onnx.export on a module "
    "that wraps the RLModule's forward_inference, or on the old API stack "
    "policy.export_model(folder, onnx=17).",
)
STABLE_BASELINES_2 = Unsupported(
    "a Stable-Baselines 2 model, for TensorFlow 1",
    "If you trust it, load it in Stable-Baselines 2, write a SavedModel of model.sess with "
    "tf.saved_model.simple_save, and convert that to ONNX: python -m tf2onnx.convert "
    "--saved-model FOLDER --output policy.onnx",
)
ORBAX = Unsupported(
    "an Orbax checkpoint of Brax or Flax",
    "Restore it, and save the parameters with brax.io.model.save_params or "
    "flax.serialization.to_bytes; or export ONNX.",
)
MCAP = Unsupported(
    "an MCAP recording, such as a ROS 2 bag",
    "Give it where a log is expected, and name its fields with --observation-columns. For a "
    "policy, export ONNX.",
)
_BY_FILE_IN_FOLDER = {
    "saved_model.pb": SAVED_MODEL,
    "rllib_checkpoint.json": RLLIB,
    "module_state.pkl": RLLIB,
    "policy_state.pkl": RLLIB,
    "_CHECKPOINT_METADATA": ORBAX,
    "_METADATA": ORBAX,
}
_BY_ENTRY_IN_ZIP = {"model.weights.h5": KERAS, "parameter_list": STABLE_BASELINES_2}
_BY_TEXT_IN_PICKLE = {
    b"stable_baselines.": STABLE_BASELINES_2,
    b"ray.rllib.": RLLIB,
    b"default_policy": RLLIB,
    b"encoder.net.mlp.0.weight": RLLIB,
    b"_hidden_layers.0._model.0.weight": RLLIB,
}
_KERAS_ATTRIBUTES = {"keras_version", "layer_names", "model_config"}


def unsupported_format(path: Path) -> Unsupported | None:
    if path.is_dir():
        return next((x for name, x in _BY_FILE_IN_FOLDER.items() if (path / name).exists()), None)
    start = first_bytes(path, _SEARCHED_BYTES)
    if start[4:8] == b"TFL3":
        return TFLITE
    if start.startswith(b"\x89MCAP"):
        return MCAP
    if start.startswith(b"\x89HDF"):
        return KERAS if _is_keras_hdf5(path) else None
    if start.startswith(b"\x80"):
        return next((x for text, x in _BY_TEXT_IN_PICKLE.items() if text in start), None)
    if start.startswith(b"PK"):
        entries = _entries(path)
        return next((x for name, x in _BY_ENTRY_IN_ZIP.items() if name in entries), None)
    return None


def _is_keras_hdf5(path: Path) -> bool:
    """Only names are read, so no link to another file is followed."""
    try:
        with h5py.File(path, "r") as file:
            is_keras_3 = all(file.id.links.exists(name) for name in (b"layers", b"vars"))
            return is_keras_3 or any(name in file.attrs for name in _KERAS_ATTRIBUTES)
    except (OSError, RuntimeError, KeyError):  # damage is reported by the reader that is tried next
        return False


def _entries(path: Path) -> list[str]:
    try:
        with open_zip(path, str(path)) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return []
