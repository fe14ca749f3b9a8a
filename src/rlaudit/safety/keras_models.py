"""The objects that a Keras model's configuration names."""

import re
from typing import Any

from rlaudit.safety.problems import ProblemLog

_CLASSES = re.compile(
    r"""Functional|Model|Sequential|InputLayer|DTypePolicy|Policy|TensorShape
    |__(ellipsis|keras_tensor|numpy|slice|tensor|tuple)__
    |Activation|Dense|EinsumDense|Embedding|Flatten|Identity|Masking|Permute|RepeatVector|Rescaling
    |Reshape|Resizing|ELU|LeakyReLU|PReLU|ReLU|Softmax|(Additive|MultiHead)?Attention
    |(Alpha|Gaussian)?Dropout|GaussianNoise|(Batch|Group|Layer|Unit)?Normalization
    |(Depthwise|Separable)?Conv[123]D(Transpose)?|(Global)?(Average|Max)Pooling[123]D
    |(Cropping|SpatialDropout|UpSampling|ZeroPadding)[123]D
    |(GRU|LSTM|SimpleRNN)(Cell)?|RNN|Bidirectional|TimeDistributed
    |Add|Average|Concatenate|Dot|Maximum|Minimum|Multiply|Subtract|TrueDivide|Mean|Sum|ExpandDims
    |GetItem|Constant|Ones|Zeros|Orthogonal|VarianceScaling|TruncatedNormal
    |(Glorot|He|Lecun|Random)(Normal|Uniform)|L1|L2|L1L2|MaxNorm|NonNeg
    |(Custom>)?(Adadelta|Adagrad|Adam|AdamW|Adamax|Nadam|RMSprop|SGD)
    |(Cosine|Exponential|Polynomial)Decay
    |Huber|Mean(Absolute|Squared)Error|(Binary|(Sparse)?Categorical)(Accuracy|Crossentropy)""",
    re.VERBOSE,
)
_FUNCTIONS = re.compile(
    r"elu|gelu|huber|linear|relu|selu|sigmoid|silu|softmax|softplus|tanh|mean_\w+_error"
)
_CODE_CLASSES = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper")


def check_keras_object(settings: dict[Any, Any], log: ProblemLog) -> None:
    """Check one mapping of a settings file, if it is a serialized Keras object."""
    if "class_name" not in settings or not settings.keys() & {"config", "module"}:
        return
    name = str(settings["class_name"])
    if name == "function":
        name = str(settings.get("config"))
        is_known = _FUNCTIONS.fullmatch(name)
    else:
        is_known = _CLASSES.fullmatch(name)
    if name in _CODE_CLASSES:
        log.finding(f"has a Keras {name} object, which holds code", name)
    elif not is_known:
        log.inconclusive(f"has the Keras object {name}, which rlaudit does not know", name)
