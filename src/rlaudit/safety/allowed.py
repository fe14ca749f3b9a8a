"""The classes and functions that model files need to name.

A library may call whatever a file hands it, with arguments from the same file. So a name belongs
here only if no arguments make it import, look up an attribute, unpickle, or touch a file. Each is
listed with its own module, since a module also holds everything that it imports.
"""

_NUMBERS = """bool bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64
    complex64 complex128"""
_SPACES = {
    "box": "Box",
    "dict": "Dict",
    "discrete": "Discrete",
    "multi_binary": "MultiBinary",
    "multi_discrete": "MultiDiscrete",
    "tuple": "Tuple",
}
_OPTIMIZERS = "Adadelta Adagrad Adam AdamW Adamax ASGD LBFGS NAdam RAdam RMSprop Rprop SGD"

# Each key and each value is a list of words.
_PYTHON = {
    "builtins": "dict list tuple set frozenset int long float bool str object slice range complex",
    "collections": "OrderedDict deque defaultdict Counter",
    "copyreg": "_reconstructor",
    "functools": "partial",
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "datetime": "date datetime timedelta timezone",
    "pathlib pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "math": "cos sin tanh exp log sqrt pow floor ceil",
}
_NUMPY = {
    "numpy": f"dtype {_NUMBERS}",
    "numpy.core.multiarray numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric numpy._core.numeric": "_frombuffer",
    "numpy.random numpy.random._pickle": """__RandomState_ctor __randomstate_ctor __generator_ctor
        __bit_generator_ctor""",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "numpy.random._pcg64": "PCG64",
    "numpy.random._mt19937": "MT19937",
}
_TORCH = {
    "torch": f"""Size Tensor device bfloat16 {_NUMBERS} FloatStorage DoubleStorage HalfStorage
        BFloat16Storage LongStorage IntStorage ShortStorage CharStorage ByteStorage BoolStorage
        ComplexFloatStorage QInt8Storage QUInt8Storage QInt32Storage per_tensor_affine
        per_channel_affine""",
    "torch.storage": "UntypedStorage",
    "torch._utils": """_rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter
        _rebuild_qtensor""",
    "torch.torch_version": "TorchVersion",
    "torch.nn.parameter": "Parameter",
    "torch.nn.modules.activation": """CELU ELU GELU Hardsigmoid Hardswish Hardtanh LeakyReLU
        LogSigmoid LogSoftmax Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softplus Softsign
        Tanh""",
    "torch.nn.modules.batchnorm": "BatchNorm1d BatchNorm2d",
    "torch.nn.modules.container": "Sequential ModuleList ModuleDict",
    "torch.nn.modules.conv": "Conv1d Conv2d",
    "torch.nn.modules.dropout": "Dropout",
    "torch.nn.modules.flatten": "Flatten",
    "torch.nn.modules.linear": "Linear Identity",
    "torch.nn.modules.normalization": "LayerNorm GroupNorm",
    "torch.nn.modules.pooling": "MaxPool2d AvgPool2d AdaptiveAvgPool2d",
    # The recurrent layers are left out: as they load, they look up attributes that the file names.
    **{f"torch.optim torch.optim.{name.lower()}": name for name in _OPTIMIZERS.split()},
}
_GYM = {
    **{f"gym.spaces.{home} gymnasium.spaces.{home}": name for home, name in _SPACES.items()},
    "gym.utils.seeding": "RandomNumberGenerator RandomNumberGenerator._generator_ctor",
    "gym.wrappers.normalize gymnasium.wrappers.normalize": "RunningMeanStd",
    "gymnasium.wrappers.utils": "RunningMeanStd",
}
_SB3 = {
    "common.buffers": """ReplayBuffer RolloutBuffer DictReplayBuffer DictRolloutBuffer
        NStepReplayBuffer""",
    "common.noise": "NormalActionNoise OrnsteinUhlenbeckActionNoise VectorizedActionNoise",
    "common.policies": """BasePolicy BasePolicy._dummy_schedule ActorCriticPolicy
        ActorCriticCnnPolicy MultiInputActorCriticPolicy""",
    "common.running_mean_std": "RunningMeanStd",
    "common.sb2_compat.rmsprop_tf_like": "RMSpropTFLike",
    "common.torch_layers": "FlattenExtractor NatureCNN CombinedExtractor",
    "common.type_aliases": "TrainFreq TrainFrequencyUnit",
    "common.utils": "FloatSchedule LinearSchedule ConstantSchedule",
    "common.vec_env.vec_normalize": "VecNormalize",
    "her.her_replay_buffer": "HerReplayBuffer",
    "her.goal_selection_strategy": "GoalSelectionStrategy",
    "dqn.policies": "DQNPolicy CnnPolicy MultiInputPolicy",
    "sac.policies": "SACPolicy CnnPolicy MultiInputPolicy",
    "td3.policies": "TD3Policy CnnPolicy MultiInputPolicy",
}
_SB3_CONTRIB = {
    "ars.policies": "ARSPolicy ARSLinearPolicy",
    "crossq.policies": "CrossQPolicy",
    "qrdqn.policies": "QRDQNPolicy CnnPolicy MultiInputPolicy",
    "tqc.policies": "TQCPolicy CnnPolicy MultiInputPolicy",
    "common.maskable.buffers": "MaskableRolloutBuffer MaskableDictRolloutBuffer",
    "common.maskable.policies": """MaskableActorCriticPolicy MaskableActorCriticCnnPolicy
        MaskableMultiInputActorCriticPolicy""",
    "common.recurrent.buffers": "RecurrentRolloutBuffer RecurrentDictRolloutBuffer",
    "common.recurrent.policies": """RecurrentActorCriticPolicy RecurrentActorCriticCnnPolicy
        RecurrentMultiInputActorCriticPolicy""",
    "common.recurrent.type_aliases": "RNNStates",
}


def names_in(table: dict[str, str], package: str = "") -> frozenset[tuple[str, str]]:
    """Every (module, name) of a table whose keys and values are lists of words."""
    return frozenset(
        (package + module, name)
        for modules, names in table.items()
        for module in modules.split()
        for name in names.split()
    )


HARMLESS = (
    names_in(_PYTHON | _NUMPY | _TORCH | _GYM)
    | names_in(_SB3, "stable_baselines3.")
    | names_in(_SB3_CONTRIB, "sb3_contrib.")
    | names_in({"rl_zoo3.utils": "SimpleLinearSchedule"})
    | names_in({"tianshou.utils.statistics": "RunningMeanStd"})
)
