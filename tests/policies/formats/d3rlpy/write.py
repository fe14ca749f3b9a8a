"""Writes the files in this folder with d3rlpy, and the actions that d3rlpy gives for them.

d3rlpy pins an old Gymnasium, so run this from an environment of its own. It was run with 2.8.1.
"""

import json
import pickle
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import d3rlpy
import numpy as np
import torch
from d3rlpy import algos, models, preprocessing
from d3rlpy.models.encoders import SimBaEncoderFactory

HERE = Path(__file__).parent
IMAGE = (2, 9, 8)


def vector(**options):
    return models.VectorEncoderFactory([6, 4], **options)


def encoders(*parts, **options):
    return {f"{part}_encoder_factory": vector(**options) for part in ("actor", "critic", *parts)}


def scalers():
    return {
        "observation_scaler": preprocessing.StandardObservationScaler(
            mean=np.array([0.5, -1, 0]), std=np.array([0.004, 2, 1])
        ),
        "action_scaler": preprocessing.MinMaxActionScaler(
            minimum=np.array([-1.9, 0]), maximum=np.array([1.7, 0.5])
        ),
    }


def configurations():
    for name in ("AWAC", "CalQL", "CQL", "DDPG", "IQL", "PRDC", "ReBRAC", "TD3", "TD3PlusBC"):
        own = encoders("value") if name == "IQL" else encoders()
        yield name.lower(), getattr(algos, f"{name}Config")(n_critics=1, **own, **scalers())
    yield "sac", algos.SACConfig(**encoders(activation="swish", use_layer_norm=True))
    yield "bcq", algos.BCQConfig(n_action_samples=7, **encoders("imitator"), **scalers())
    yield "plas", algos.PLASConfig(**encoders("imitator"), **scalers())
    yield "plas_perturbed", algos.PLASWithPerturbationConfig(**encoders("imitator"))
    yield "bear", algos.BEARConfig(**encoders("imitator"))
    spread = preprocessing.MinMaxObservationScaler(np.array([-1, -2, 0]), np.array([1, 4, 9]))
    normed = vector(
        activation="tanh", use_batch_norm=True, dropout_rate=0.3, last_activation="gelu"
    )
    yield "bc", algos.BCConfig(encoder_factory=normed, observation_scaler=spread)
    bare = vector(exclude_last_activation=True)
    yield "bc_stochastic", algos.BCConfig(encoder_factory=bare, policy_type="stochastic")
    yield "bc_simba", algos.BCConfig(encoder_factory=SimBaEncoderFactory(4, 6, 2))
    for name in ("DQN", "DoubleDQN", "NFQ", "DiscreteCQL", "DiscreteBC"):
        yield name.lower(), getattr(algos, f"{name}Config")(encoder_factory=vector())
    quantiles = models.QRQFunctionFactory(n_quantiles=5)
    yield "dqn_qr", algos.DQNConfig(encoder_factory=vector(), q_func_factory=quantiles, n_critics=2)
    yield "discretebcq", algos.DiscreteBCQConfig(encoder_factory=vector(), action_flexibility=0.5)
    yield "discretesac", algos.DiscreteSACConfig(**encoders())
    eyes = models.PixelEncoderFactory([[3, 3, 2], [2, 2, 1]], 5, use_batch_norm=True)
    pixels = preprocessing.PixelObservationScaler()
    yield "dqn_pixels", algos.DQNConfig(encoder_factory=eyes, observation_scaler=pixels)


def written(name, config, seed):
    d3rlpy.seed(seed)
    algo, rng = config.create(), np.random.default_rng(0)
    discrete = algo.get_action_type() == d3rlpy.ActionSpace.DISCRETE
    if "pixels" in name:
        seen = rng.integers(256, size=(40, *IMAGE), dtype=np.uint8)
    else:
        seen = (rng.normal(size=(40, 3)) * [0.01, 2, 2] + [0.5, 0, 0]).astype(np.float32)
    algo.create_impl(seen.shape[1:], 4 if discrete else 2)
    for module in vars(algo.impl.modules).values():
        for key, tensor in module.state_dict().items() if hasattr(module, "forward") else ():
            if tensor.is_floating_point():
                tensor += 0.4 * (torch.rand_like if "var" in key else torch.randn_like)(tensor)
    algo.save(HERE / f"{name}.d3")
    loaded = d3rlpy.load_learnable(HERE / f"{name}.d3")
    # BCQ draws latents at every step. It gets those that rlaudit fixes.
    latents = torch.tensor(np.random.default_rng(0).standard_normal((7, 4))).float()
    fixed = patch("torch.randn", lambda *_, **__: latents.repeat(len(seen), 1))
    with fixed if name == "bcq" else nullcontext():
        return algo, seen, loaded.predict(seen)


expected = {}
for name, config in configurations():
    for seed in range(100):  # until the actions vary enough to show a mistake
        algo, seen, actions = written(name, config, seed)
        if len(np.unique(actions.round(2), axis=0)) >= (3 if actions.ndim == 1 else 20):
            break
    expected |= {f"{name}.observations": seen, f"{name}.actions": actions}
    if name == "cql":
        algo.save_model(HERE / "cql.pt")
        params = json.loads(pickle.loads((HERE / "cql.d3").read_bytes())["config"])
        (HERE / "params.json").write_text(json.dumps(params))
np.savez_compressed(HERE / "expected.npz", **expected)
