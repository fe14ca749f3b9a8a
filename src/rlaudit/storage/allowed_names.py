"""The allowlist of classes and functions that model files may name, for `check` and the loader.

A library may call whatever a file names, with arguments from the same file. So a name is harmless
only if no arguments make it import a module, return an attribute that the file names, unpickle, or
write a file. Each name is listed with the module that defines it, because a module also exposes
everything that it imports.

In the tables, each key is a list of modules and each value a list of names, separated by spaces.
"""

import re
from typing import Literal

Status = Literal["harmless", "guarded", "configurable", "foreign"]
"""How a pickle may use a name.

- harmless: in any way.
- guarded: only in the calls that its format makes, where `check` can see the arguments.
- configurable: as a reference. The class imports what its settings name, so those are checked too.
- foreign: not at all, since it is not on the allowlist.
"""

_NUMBER_TYPES = """bool bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32
    float64 complex64 complex128"""
_OPTIMIZERS = "Adadelta Adagrad Adam AdamW Adamax ASGD LBFGS NAdam RAdam RMSprop Rprop SGD"
_TORCH_FUNCTIONS = "abs celu cos exp log relu selu sigmoid sin softmax tanh"
_ACTIVATIONS = """celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid
    log_softmax mish relu relu6 selu sigmoid silu softmax softplus softsign tanh"""


def _each(templates: str, values: str) -> str:
    """Every template with its braces replaced by every value."""
    return " ".join(name.format(value) for name in templates.split() for value in values.split())


_PYTHON = {
    "builtins": """dict list tuple set frozenset int long float bool str unicode object slice range
        xrange complex Ellipsis""",
    "argparse": "Namespace",
    "array": "array _array_reconstructor",
    "collections": "OrderedDict deque defaultdict Counter",
    "copyreg": "_reconstructor",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "functools": "partial",
    "math": "cos sin tanh exp log sqrt pow floor ceil",
    "packaging.version": "Version _Version",
    "packaging._structures": "InfinityType NegativeInfinityType",
    "pathlib pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "pytz": "_UTC _p",
    "random": "Random",
    "re": "_compile",
    "types": "SimpleNamespace",
    "typing": "Any",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo ZoneInfo._unpickle",
}
_NUMPY = {
    "numpy": f"""dtype {_NUMBER_TYPES} intc longlong str_ bytes_ object_ void record datetime64
        timedelta64 tanh exp log sqrt mean array zeros ones full""",
    "numpy.core.multiarray numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric numpy._core.numeric": "_frombuffer",
    "numpy.ma numpy.ma.core": "MaskedArray",
    "numpy.random numpy.random._pickle": """__RandomState_ctor __randomstate_ctor __generator_ctor
        __bit_generator_ctor""",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64 PCG64DXSM",
    "numpy.random._philox": "Philox",
    "numpy.random._sfc64": "SFC64",
    "ml_dtypes": "bfloat16 float8_e4m3fn float8_e5m2",
    **{
        f"scipy.sparse.{layout} scipy.sparse._{layout}": f"{layout}_matrix {layout}_array"
        for layout in ("coo", "csc", "csr")
    },
    "scipy.spatial.transform._rotation": "Rotation",
}
_SKLEARN_LOSSES = "AbsoluteError HalfBinomialLoss HalfMultinomialLoss HalfSquaredError HuberLoss"
_SKLEARN = {
    "_loss._loss": _each("Cy{}", _SKLEARN_LOSSES) + " __pyx_unpickle_CyHalfMultinomialLoss",
    "_loss.link": "IdentityLink Interval LogitLink MultinomialLogit",
    "_loss.loss": _SKLEARN_LOSSES,
    "cluster._kmeans": "KMeans MiniBatchKMeans",
    "compose._column_transformer": "ColumnTransformer",
    "decomposition._incremental_pca": "IncrementalPCA",
    "decomposition._pca": "PCA",
    "decomposition._truncated_svd": "TruncatedSVD",
    "dummy": "DummyClassifier DummyRegressor",
    "ensemble._forest": _each("ExtraTrees{} RandomForest{}", "Classifier Regressor"),
    "ensemble._gb": "GradientBoostingClassifier GradientBoostingRegressor",
    "ensemble._hist_gradient_boosting.binning": "_BinMapper",
    "ensemble._hist_gradient_boosting.gradient_boosting": _each(
        "HistGradientBoosting{}", "Classifier Regressor"
    ),
    "ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "ensemble._iforest": "IsolationForest",
    "gaussian_process._gpr": "GaussianProcessRegressor",
    "gaussian_process.kernels": "ConstantKernel Matern Product RBF Sum WhiteKernel",
    "impute._base": "SimpleImputer",
    "kernel_approximation": "Nystroem RBFSampler",
    "linear_model._base": "LinearRegression",
    "linear_model._coordinate_descent": "ElasticNet Lasso",
    "linear_model._logistic": "LogisticRegression",
    "linear_model._ridge": "Ridge",
    "linear_model._sgd_fast": "Hinge",
    "linear_model._stochastic_gradient": "SGDClassifier SGDRegressor",
    "metrics._dist_metrics": "EuclideanDistance EuclideanDistance64 newObj",
    "mixture._gaussian_mixture": "GaussianMixture",
    "multioutput": "MultiOutputClassifier MultiOutputRegressor",
    "naive_bayes": "GaussianNB",
    "neighbors._classification": "KNeighborsClassifier",
    "neighbors._kd_tree": "KDTree newObj",
    "neighbors._regression": "KNeighborsRegressor",
    "neighbors._unsupervised": "NearestNeighbors",
    "neural_network._multilayer_perceptron": "MLPClassifier MLPRegressor",
    "neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "pipeline": "FeatureUnion Pipeline",
    "preprocessing._data": """MaxAbsScaler MinMaxScaler Normalizer PowerTransformer
        QuantileTransformer RobustScaler StandardScaler""",
    "preprocessing._discretization": "KBinsDiscretizer",
    "preprocessing._encoders": "OneHotEncoder OrdinalEncoder",
    "preprocessing._label": "LabelBinarizer LabelEncoder",
    "preprocessing._polynomial": "PolynomialFeatures",
    "svm._classes": "LinearSVC LinearSVR SVC SVR",
    "tree._classes": _each("DecisionTree{} ExtraTree{}", "Classifier Regressor"),
    "tree._tree": "Tree",
}
_PANDAS_DTYPES = _each("Int{}Dtype UInt{}Dtype", "8 16 32 64")
# pandas 3 pickles its classes under their public modules, and earlier versions under private ones.
_PANDAS = {
    "pandas pandas.core.frame": "DataFrame",
    "pandas pandas.core.series": "Series",
    "pandas pandas.core.arrays.boolean": "BooleanDtype",
    "pandas pandas.core.arrays.categorical": "Categorical",
    "pandas pandas.core.arrays.floating": "Float32Dtype Float64Dtype",
    "pandas pandas.core.arrays.integer": _PANDAS_DTYPES,
    "pandas pandas.core.arrays.string_": "StringDtype",
    "pandas pandas.core.dtypes.dtypes": """ArrowDtype CategoricalDtype DatetimeTZDtype
        IntervalDtype PeriodDtype""",
    "pandas pandas.core.indexes.base": "Index",
    "pandas pandas.core.indexes.category": "CategoricalIndex",
    "pandas pandas.core.indexes.datetimes": "DatetimeIndex",
    "pandas pandas.core.indexes.interval": "IntervalIndex",
    "pandas pandas.core.indexes.multi": "MultiIndex",
    "pandas pandas.core.indexes.period": "PeriodIndex",
    "pandas pandas.core.indexes.range": "RangeIndex",
    "pandas pandas.core.indexes.timedeltas": "TimedeltaIndex",
    "pandas pandas._libs.interval": "Interval",
    "pandas pandas._libs.missing": "NA",
    "pandas.arrays pandas.core.arrays.arrow.array": "ArrowExtensionArray",
    "pandas.arrays pandas.core.arrays.boolean": "BooleanArray",
    "pandas.arrays pandas.core.arrays.datetimes": "DatetimeArray",
    "pandas.arrays pandas.core.arrays.floating": "FloatingArray",
    "pandas.arrays pandas.core.arrays.integer": "IntegerArray",
    "pandas.arrays pandas.core.arrays.interval": "IntervalArray",
    "pandas.arrays pandas.core.arrays.period": "PeriodArray",
    "pandas.arrays pandas.core.arrays.string_": "StringArray",
    "pandas.arrays pandas.core.arrays.string_arrow": "ArrowStringArray",
    "pandas.arrays pandas.core.arrays.timedeltas": "TimedeltaArray",
    "pandas.core.indexes.base": "_new_Index",
    "pandas.core.indexes.datetimes": "_new_DatetimeIndex",
    "pandas.core.indexes.frozen": "FrozenList",
    "pandas.core.indexes.interval": "_new_IntervalIndex",
    "pandas.core.indexes.numeric": "Int64Index Float64Index",
    "pandas.core.internals.blocks": "new_block",
    "pandas.core.internals.managers": "BlockManager SingleBlockManager",
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.internals": "_unpickle_block",
    "pandas._libs.interval": "__pyx_unpickle_IntervalMixin",
    "pandas._libs.tslibs.nattype": "_nat_unpickle __nat_unpickle",
    "pandas._libs.tslibs.offsets": """Nano Micro Milli Second Minute Hour Day BusinessDay Week
        MonthBegin MonthEnd QuarterBegin QuarterEnd YearBegin YearEnd""",
    "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle Timedelta",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
    "pyarrow.lib": "_restore_array py_buffer type_for_alias chunked_array",
}
_TORCH_STORAGES = _each(
    "{}Storage",
    """Float Double Half BFloat16 Long Int Short Char Byte Bool ComplexFloat ComplexDouble QInt8
    QUInt8 QInt32""",
)
_TORCH = {
    "torch": f"""Size Tensor device bfloat16 {_NUMBER_TYPES} float8_e4m3fn float8_e5m2 qint8 quint8
        qint32 per_tensor_affine per_channel_affine per_tensor_symmetric per_channel_symmetric
        {_TORCH_STORAGES} {_TORCH_FUNCTIONS}""",
    "torch.cuda": _TORCH_STORAGES,
    "torch._C": "Generator _VariableFunctionsClass "
    + _each("_VariableFunctionsClass.{}", _TORCH_FUNCTIONS),
    "torch._C._nn torch.nn.functional": f"{_ACTIVATIONS} mse_loss smooth_l1_loss huber_loss",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": """_rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter
        _rebuild_parameter_with_state _rebuild_qtensor _rebuild_sparse_tensor
        _rebuild_meta_tensor_no_storage""",
    "torch.distributions.bernoulli": "Bernoulli",
    "torch.distributions.beta": "Beta",
    "torch.distributions.categorical": "Categorical",
    "torch.distributions.dirichlet": "Dirichlet",
    "torch.distributions.independent": "Independent",
    "torch.distributions.multivariate_normal": "MultivariateNormal",
    "torch.distributions.normal": "Normal",
    "torch.distributions.one_hot_categorical": "OneHotCategorical",
    "torch.distributions.transformed_distribution": "TransformedDistribution",
    "torch.distributions.transforms": _each("{}Transform", "Affine Compose Exp Sigmoid Tanh"),
    "torch.distributions.uniform": "Uniform",
    "torch.nn.init": """constant_ zeros_ normal_ uniform_ orthogonal_ xavier_normal_ xavier_uniform_
        kaiming_normal_ kaiming_uniform_""",
    "torch.nn.parallel.data_parallel": "DataParallel",
    "torch.nn.parameter": "Parameter UninitializedParameter UninitializedBuffer",
    "torch.nn.utils.prune": """CustomFromMask Identity L1Unstructured LnStructured RandomStructured
        RandomUnstructured""",
    "torch.nn.utils.rnn": "PackedSequence",
    "torch.nn.utils.spectral_norm": """SpectralNorm SpectralNormLoadStateDictPreHook
        SpectralNormStateDictHook""",
    "torch.nn.utils.weight_norm": "WeightNorm",
    "torch.optim.lr_scheduler": """ChainedScheduler ConstantLR CosineAnnealingLR
        CosineAnnealingWarmRestarts CyclicLR ExponentialLR LambdaLR LinearLR MultiStepLR
        MultiplicativeLR OneCycleLR PolynomialLR ReduceLROnPlateau SequentialLR StepLR""",
    **{f"torch.optim torch.optim.{name.lower()}": name for name in _OPTIMIZERS.split()},
    "torch.optim.swa_utils": "AveragedModel",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage TypedStorage",
    "torch.torch_version": "TorchVersion",
    "torch.utils.data.dataset": "Subset TensorDataset",
    "torch.utils.hooks": "RemovableHandle",
    "torchvision.models.resnet": "BasicBlock Bottleneck ResNet",
}
_TORCH_LAYERS = {
    "activation": """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU
        LogSigmoid LogSoftmax Mish MultiheadAttention PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid
        Softmax Softmax2d Softmin Softplus Softshrink Softsign Tanh Tanhshrink Threshold""",
    "batchnorm": _each("BatchNorm{}d LazyBatchNorm{}d", "1 2 3") + " SyncBatchNorm",
    "channelshuffle": "ChannelShuffle",
    "container": "ModuleDict ModuleList ParameterDict ParameterList Sequential",
    "conv": _each("Conv{}d ConvTranspose{}d LazyConv{}d LazyConvTranspose{}d", "1 2 3"),
    "distance": "CosineSimilarity PairwiseDistance",
    "dropout": _each("Dropout{}d", "1 2 3") + " Dropout AlphaDropout FeatureAlphaDropout",
    "flatten": "Flatten Unflatten",
    "fold": "Fold Unfold",
    "instancenorm": _each("InstanceNorm{}d", "1 2 3"),
    "linear": "Bilinear Identity LazyLinear Linear NonDynamicallyQuantizableLinear",
    "loss": _each("{}Loss", "BCE BCEWithLogits CrossEntropy Huber KLDiv L1 MSE NLL SmoothL1"),
    "module": "Module",
    "normalization": "GroupNorm LayerNorm LocalResponseNorm RMSNorm",
    "padding": _each(
        "CircularPad{}d ConstantPad{}d ReflectionPad{}d ReplicationPad{}d ZeroPad{}d", "1 2 3"
    ),
    "pixelshuffle": "PixelShuffle PixelUnshuffle",
    "pooling": _each(
        "AdaptiveAvgPool{}d AdaptiveMaxPool{}d AvgPool{}d LPPool{}d MaxPool{}d MaxUnpool{}d",
        "1 2 3",
    ),
    "rnn": "GRU GRUCell LSTM LSTMCell RNN RNNCell",
    "sparse": "Embedding EmbeddingBag",
    "transformer": """Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder
        TransformerEncoderLayer""",
    "upsampling": "Upsample UpsamplingBilinear2d UpsamplingNearest2d",
}
_OPTAX_STATES = """EmptyState TraceState EmaState ScaleState ScaleByAdamState ScaleByRmsState
    ScaleByRStdDevState ScaleByRssState ScaleByScheduleState ScaleByLionState MaskedState
    MaskedNode MultiStepsState InjectHyperparamsState InjectStatefulHyperparamsState
    WrappedScheduleState"""
_JAX = {
    "jax.numpy": f"bfloat16 {_NUMBER_TYPES}",
    "jax._src.prng jax._src.random.prng": "PRNGImpl PRNGKeyArray",
    "jax._src.prng jax._src.random.threefry2x32": _each(
        "threefry_{}", "fold_in random_bits seed split"
    ),
    "flax.core.frozen_dict": "FrozenDict",
    "flax.nnx.statelib": "State",
    "flax.nnx.tracers": "TraceState",
    "flax.nnx.variablelib": "Param BatchStat Variable VariableState",
    """optax._src.base optax._src.transform optax._src.wrappers optax.schedules._inject
        optax.transforms._accumulation optax.transforms._masking""": _OPTAX_STATES,
    "brax.training.acme.running_statistics": """RunningStatisticsState NestedMeanStd
        NormalizationMode""",
    "brax.training.agents.ppo.losses": "PPONetworkParams",
    "brax.training.types": "UInt64",
}
_SPACES = {
    "box": "Box",
    "dict": "Dict",
    "discrete": "Discrete",
    "graph": "Graph",
    "multi_binary": "MultiBinary",
    "multi_discrete": "MultiDiscrete",
    "oneof": "OneOf",
    "sequence": "Sequence",
    "text": "Text",
    "tuple": "Tuple",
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
    "common.distributions": _each(
        "{}Distribution",
        """Bernoulli Categorical DiagGaussian MultiCategorical SquashedDiagGaussian
        StateDependentNoise""",
    )
    + " TanhBijector",
    "common.noise": "NormalActionNoise OrnsteinUhlenbeckActionNoise VectorizedActionNoise",
    "common.policies": """BasePolicy BasePolicy._dummy_schedule ActorCriticPolicy
        ActorCriticCnnPolicy MultiInputActorCriticPolicy ContinuousCritic""",
    "common.running_mean_std": "RunningMeanStd",
    "common.sb2_compat.rmsprop_tf_like": "RMSpropTFLike",
    "common.torch_layers": "FlattenExtractor NatureCNN CombinedExtractor MlpExtractor",
    "common.type_aliases": "TrainFreq TrainFrequencyUnit",
    "common.utils": """FloatSchedule LinearSchedule ConstantSchedule constant_fn get_linear_fn
        get_schedule_fn""",
    "common.vec_env.vec_normalize": "VecNormalize",
    "her.her_replay_buffer": "HerReplayBuffer",
    "her.goal_selection_strategy": "GoalSelectionStrategy",
    "dqn.policies": "DQNPolicy CnnPolicy MultiInputPolicy QNetwork",
    "sac.policies": "SACPolicy CnnPolicy MultiInputPolicy Actor",
    "td3.policies": "TD3Policy CnnPolicy MultiInputPolicy Actor",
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
_SB2 = {
    "common.noise ddpg.noise": """NormalActionNoise OrnsteinUhlenbeckActionNoise
        AdaptiveParamNoiseSpec""",
    "common.policies": """MlpPolicy MlpLstmPolicy MlpLnLstmPolicy CnnPolicy CnnLstmPolicy
        CnnLnLstmPolicy nature_cnn""",
    "common.running_mean_std": "RunningMeanStd",
    "common.vec_env.vec_normalize": "VecNormalize",
    "ddpg.policies deepq.policies sac.policies td3.policies": """MlpPolicy LnMlpPolicy CnnPolicy
        LnCnnPolicy""",
    "her.replay_buffer": "GoalSelectionStrategy",
}
_OTHER_LIBRARIES = {
    "accelerate.utils.dataclasses": "DistributedType",
    "dotmap": "DotMap",
    "easydict": "EasyDict",
    "imitation.data.types": "Trajectory TrajectoryWithRew Transitions TransitionsWithRew",
    """lightning.fabric.utilities.data lightning_fabric.utilities.data
        pytorch_lightning.utilities.parsing""": "AttributeDict",
    "ml_collections.config_dict.config_dict": "ConfigDict FrozenConfigDict",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
    "ray.rllib.algorithms.algorithm_config": """TorchCompileWhatToCompile
        AlgorithmConfig.DEFAULT_POLICY_MAPPING_FN
        AlgorithmConfig.DEFAULT_AGENT_TO_MODULE_MAPPING_FN""",
    "ray.rllib.core.learner.learner": "TorchCompileWhatToCompile",
    "ray.rllib.utils.metrics.metrics_logger": "_DummyRLock",
    "rl_zoo3.utils": "SimpleLinearSchedule",
    "tensorflow.python.ops.gen_nn_ops": "elu relu selu",
    "tensorflow.python.ops.math_ops tensorflow.python.ops.gen_math_ops": "sigmoid tanh",
    "tensordict._reductions": "_make_td",
    "tensordict._td": "TensorDict",
    "tianshou.data.batch": "Batch",
    "tianshou.data.buffer.base tianshou.data.buffer.buffer_base": "ReplayBuffer",
    "tianshou.data.buffer.vecbuf": "VectorReplayBuffer",
    "tianshou.utils.statistics": "RunningMeanStd",
    "transformers.trainer_pt_utils": "AcceleratorConfig",
    "transformers.trainer_utils": "HubStrategy IntervalStrategy SaveStrategy SchedulerType",
    "transformers.training_args": "OptimizerNames",
}
_GUARDED = {
    "builtins": "bytes bytearray getattr",
    "_codecs": "encode",
    _each("{}.cloudpickle {}.cloudpickle_fast", "cloudpickle ray.cloudpickle"): """_builtin_type
        subimport _make_function _make_skel_func _fill_function _function_setstate _make_cell
        _make_empty_cell""",
    "dill._dill": "_create_array _load_type",
    "jax._src.array": "_reconstruct_array",
    "jax._src.device_array": "reconstruct_device_array",
    "joblib.numpy_pickle": "NumpyArrayWrapper",
    "numpy": "ndarray matrix recarray",
    "numpy.ma.core": "_mareconstruct",
    "numpy.rec": "recarray",
    "torch.nn.modules.module": "_WrappedHook",
    "torch.storage": "_load_from_bytes",
}
_SCRIPT_HELPERS = "restore_type_tag " + _each("build_{}list", "tensor int double bool")

_CONFIGURABLE = re.compile(
    r"""(stable_baselines3?|sb3_contrib)\.(\w+\.){2}(DDPG|DQN|SAC|TD3|TQC|QRDQN)
    |(gym|gymnasium)\.envs\.registration\.(Env|Wrapper)Spec
    |transformers\.training_args(\.|_seq2seq\.Seq2Seq)TrainingArguments
    |trl\.trainer\.[a-z]+_config\.[A-Z][A-Za-z]+Config|accelerate\.state\.PartialState
    |ray\.tune\.logger(\.unified)?\.UnifiedLogger""",
    re.VERBOSE,
)
# RLlib has hundreds of classes and moves them between releases, so they are matched by a rule.
_RLLIB_MODULES = re.compile(
    r"""ray\.rllib\.(agents|algorithms|callbacks|connectors|core|models|policy
        |env\.(single|multi)_agent_(env_runner|episode)|evaluation\.collectors
        |utils\.(exploration|filter|metrics|replay_buffers|schedules))(\.[a-z]\w*)*""",
    re.VERBOSE,
)
_RLLIB_CLASSES = re.compile(
    r"""(?=[A-Z])\w*(Buffer|Callbacks?|Catalog|Config|Connector|Filter|Learner|Policy|RLModule
        |RunningStat|Spec|Stats|ViewRequirement)""",
    re.VERBOSE,
)
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def _names_in(table: dict[str, str], package: str = "") -> frozenset[tuple[str, str]]:
    return frozenset(
        (package + module, name)
        for modules, names in table.items()
        for module in modules.split()
        for name in names.split()
    )


HARMLESS = frozenset[tuple[str, str]]().union(
    *map(_names_in, (_PYTHON, _NUMPY, _PANDAS, _TORCH, _JAX, _GYM, _OTHER_LIBRARIES)),
    _names_in(_TORCH_LAYERS, "torch.nn.modules."),
    _names_in(_SKLEARN, "sklearn."),
    _names_in(_SB3, "stable_baselines3."),
    _names_in(_SB3_CONTRIB, "sb3_contrib."),
    _names_in(_SB2, "stable_baselines."),
)
"""Each name as (module, name)."""
GUARDED = _names_in(_GUARDED)


def current_module_name(module: str) -> str:
    """The module that Python 3 imports for `module`, which a pickle may name as Python 2 did."""
    return _PYTHON_2_MODULES.get(module, module)


def name_status(module: str, name: str, *, torchscript: bool = False) -> Status:
    """With `torchscript`, the pickle is read by TorchScript, which defines classes of its own."""
    if (module, name) in HARMLESS or (torchscript and _is_torchscript_name(module, name)):
        return "harmless"
    if (module, name) in GUARDED:
        return "guarded"
    if "." not in name and _is_configurable(module, name):
        return "configurable"
    return "foreign"


def _is_torchscript_name(module: str, name: str) -> bool:
    if module == "torch.jit._pickle":
        return name in _SCRIPT_HELPERS.split()
    if ".torch.classes" in module:  # classes in native code
        return is_packed_weights(f"{module}.{name}")
    return module.partition(".")[0] == "__torch__"


def is_packed_weights(path: str) -> bool:
    """Whether `path` is one of the native classes that hold a quantized layer's weights."""
    pattern = (
        r"__torch__\.torch\.classes\.(quantized\.(Linear|Conv[23]d)Packed|rnn\.Cell)ParamsBase"
    )
    return re.fullmatch(pattern, path) is not None


def _is_configurable(module: str, name: str) -> bool:
    if not _RLLIB_MODULES.fullmatch(module):
        return _CONFIGURABLE.fullmatch(f"{module}.{name}") is not None
    # A class that is named after its file is defined there, and not merely imported.
    file_name = module.rpartition(".")[2].replace("_", "")
    named_after_file = name[:1].isupper() and name.lower() == file_name
    return named_after_file or _RLLIB_CLASSES.fullmatch(name) is not None
