"""Writes these folders with the training libraries themselves: `python write.py LIBRARY`.

Run it once for each version, in an environment of its own: rsl-rl-lib 2.3.3, 3.1.0 and 6.1.0;
rl-games 1.6.5; skrl 1.4.3 and 2.1.1; sample-factory 2.1.1; tianshou 0.5.1 and 2.1.0; and
mlagents 1.1.0. Each folder's expected.npz has observations (steps, batch, ...), the library's
actions along them, the checkpoint's name, and the keywords that `load_policy` needs.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import yaml
from gymnasium.spaces import Box, Discrete
from torch import nn

HERE = Path(__file__).parent
SIZE, BATCH = 5, 4
SPACE, ACTIONS = Box(-np.inf, np.inf, (SIZE,)), Box(-2, 2, (2,))
VECTORS = torch.tensor(np.random.default_rng(0).normal(1, 3, (6, BATCH, SIZE)), dtype=torch.float32)


def scrambled(module):
    """With weights and statistics far from their first values, so that none can be overlooked."""
    for name, tensor in module.state_dict().items():
        kind = name.rpartition(".")[2]
        if not torch.is_tensor(tensor) or kind.startswith(("range_", "support", "tau_hat")):
            continue
        if kind in ("_std", "running_var", "running_variance", "normalization_steps"):
            tensor.copy_(torch.rand(tensor.shape) * 3 + (1 if "steps" in kind else 0.1))
        elif tensor.is_floating_point() and not kind.endswith(("vector", "count")):
            tensor.normal_(0, 0.05 if tensor.ndim == 4 else 0.6)
    return module.eval()


def write(case, name, saved, act, settings=None, observations=VECTORS, **answers):
    folder = HERE / case
    for file, content in {name: saved, **(settings or {})}.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        if file.endswith((".pt", ".pth")):
            torch.save(content, folder / file)
        else:
            (folder / file).write_text((json.dumps if "json" in file else yaml.dump)(content))
    with torch.no_grad():
        actions = np.array([np.asarray(act(batch.clone())) for batch in observations])
    arrays = {"observations": observations.numpy(), "actions": actions}
    np.savez_compressed(folder / "expected.npz", **arrays, name=name, answers=json.dumps(answers))


def rsl_rl():
    from rsl_rl import modules
    from tensordict import TensorDict

    major, groups = int(version("rsl-rl-lib")[0]), {"policy": ["x"], "critic": ["x"]}
    sizes = {"actor_hidden_dims": [6, 7], "critic_hidden_dims": [3]}

    def seen(x):
        return TensorDict({"x": x}, [BATCH])

    if major == 2:
        model = modules.ActorCriticRecurrent(
            SIZE, SIZE, 2, **sizes, activation="lrelu", rnn_hidden_dim=3, rnn_num_layers=2
        )
        model, scale = scrambled(model), scrambled(modules.EmpiricalNormalization([SIZE]))
        saved = {"model_state_dict": model.state_dict(), "obs_norm_state_dict": scale.state_dict()}
        saved |= {"iter": 9, "infos": None}
        write(
            "rsl_rl-2",
            "model_9.pt",
            saved,
            lambda x: model.act_inference(scale(x)),
            activation="lrelu",
        )
    elif major == 3:
        options = {**sizes, "activation": "elu", "actor_obs_normalization": True, "rnn_type": "gru"}
        model = modules.ActorCriticRecurrent(
            seen(VECTORS[0]), groups, 2, rnn_hidden_dim=3, **options
        )
        saved = {"model_state_dict": scrambled(model).state_dict(), "iter": 9, "infos": None}
        settings = {"params/agent.yaml": {"seed": 42, "policy": options, "clip_actions": None}}
        write("rsl_rl-3", "model_9.pt", saved, lambda x: model.act_inference(seen(x)), settings)
    else:
        from rsl_rl.models import MLPModel, RNNModel

        kinds = {
            "Gaussian": (RNNModel, {"rnn_hidden_dim": 3}),
            "HeteroscedasticGaussian": (MLPModel, {}),
            "SquashedGaussian": (MLPModel, {}),
        }
        for kind, (make, more) in kinds.items():
            options = {"hidden_dims": [6], "activation": "swish", "obs_normalization": True, **more}
            options["distribution_cfg"] = {"class_name": f"{kind}Distribution"}
            settings = {"params/agent.yaml": json.loads(json.dumps({"actor": options}))}
            model = scrambled(make(seen(VECTORS[0]), groups, "policy", 2, **options))
            saved = {"actor_state_dict": model.state_dict(), "iter": 9, "infos": None}
            write(f"rsl_rl-6-{kind}", "model_9.pt", saved, lambda x, m=model: m(seen(x)), settings)


def rl_games():
    from rl_games.algos_torch import players

    plain = {"name": "default"}
    continuous = {"mu_activation": "None", "sigma_activation": "None", "fixed_sigma": True}
    continuous |= {"mu_init": plain, "sigma_init": {"name": "const_initializer", "val": 0}}
    memory = {"units": 3, "layers": 1, "layer_norm": True}
    cases = {
        "plain": {},
        "gru-after": {"rnn": memory | {"name": "gru", "concat_input": True, "concat_output": True}},
        "lstm-before": {"separate": True, "rnn": memory | {"name": "lstm", "before_mlp": True}},
        "discrete": {"space": {"discrete": None}},
        "sac": {"name": "soft_actor_critic", "separate": True, "log_std_bounds": [-5, 2]},
    }
    for case, changes in cases.items():
        network = {"name": "actor_critic", "space": {"continuous": continuous}}
        network |= {"mlp": {"units": [6, 7], "activation": "elu", "initializer": plain}} | changes
        model, make = {
            "discrete": ("discrete_a2c", players.PpoPlayerDiscrete),
            "sac": ("soft_actor_critic", players.SACPlayer),
        }.get(case, ("continuous_a2c_logstd", players.PpoPlayerContinuous))
        params = {"model": {"name": model}, "network": network}
        spaces = {"observation_space": SPACE}
        spaces["action_space"] = Discrete(3) if case == "discrete" else ACTIONS
        config = {"env_name": "", "env_info": spaces, "device_name": "cpu", "normalize_input": True}
        player = make(params | {"config": config})
        player.has_batch_dimension, player.batch_size = True, BATCH
        player.reset()
        saved = {"model": scrambled(player.model).state_dict(), "last_mean_rewards": np.float32(1)}
        if case == "sac":
            saved = {k: v.state_dict() for k, v in player.model.sac_network.named_children()}
            saved["running_mean_std"] = player.model.running_mean_std.state_dict()
        known = case in ("plain", "discrete")
        answers = {} if known else {"activation": "elu"}
        answers |= {} if case in ("discrete", "sac") else {"rescale": "-2,2"}
        settings = {"config.yaml": {"train": {"params": params}}} if known else None
        write(
            f"rl_games-{case}",
            "nn/run.pth",
            saved,
            lambda x, p=player: p.get_action(x, True),
            settings,
            **answers,
        )


def skrl():
    from skrl.agents.torch.ppo import PPO
    from skrl.resources.preprocessors.torch import RunningStandardScaler
    from skrl.utils.model_instantiators import torch as make

    old = version("skrl") < "2"
    scaled, source = ("state", "states") if old else ("observation", "observations")
    spaces = {"observation_space": SPACE, "action_space": ACTIONS, "device": "cpu"}
    network = [{"name": "net", "input": source.upper(), "layers": [6, 7], "activations": "elu"}]
    policy, value = (
        {"network": network, "output": "2 * tanh(ACTIONS)"},
        {"network": network, "output": "ONE"},
    )
    if old:
        shared = make.shared_model(**spaces, roles=["policy", "value"], parameters=[policy, value])
        models = {"policy": shared, "value": shared}
    else:
        policy["output"] = "ACTIONS"
        models = {"policy": make.gaussian_model(**spaces, **policy)}
        models["value"] = make.deterministic_model(**spaces, **value)
    for role, model in models.items():
        model.compute({source: VECTORS[0]}, role)  # its layers are lazy
    config = {f"{scaled}_preprocessor": RunningStandardScaler}
    config[f"{scaled}_preprocessor_kwargs"] = {"size": SPACE, "device": "cpu"}
    agent = PPO(models=models, cfg=config, **spaces)
    parts = {k: v for k, v in agent.checkpoint_modules.items() if k != "optimizer"}
    saved = {name: scrambled(part).state_dict() for name, part in parts.items()}

    def act(x):
        inputs = {source: parts[f"{scaled}_preprocessor"](x)}
        return models["policy"].act(inputs, role="policy")[-1]["mean_actions"]

    if old:
        settings = {"params/agent.yaml": {"models": {"policy": policy}}}
        write("skrl-1", "checkpoints/best_agent.pt", saved, act, settings)
    else:
        write("skrl-2", "checkpoints/agent_9.pt", saved, act, activation="elu,identity")
        apart = {f"{scaled}_preprocessor_9.pt": saved[f"{scaled}_preprocessor"]}
        write("skrl-2-apart", "policy_9.pt", saved["policy"], act, apart, activation="elu,identity")


def sample_factory():
    from sample_factory.algo.utils.action_distributions import argmax_actions
    from sample_factory.cfg.arguments import default_cfg
    from sample_factory.model.actor_critic import create_actor_critic
    from sample_factory.model.model_utils import get_rnn_size

    pixels = torch.randint(0, 256, (2, BATCH, 1, 20, 20), dtype=torch.uint8)
    apart = {"actor_critic_share_weights": False, "adaptive_stddev": False, "use_rnn": False}
    cases = {
        "gru": ({"obs": SPACE}, ACTIONS, {"rnn_num_layers": 2, "obs_scale": 2.0}),
        "separate": ({"obs": SPACE}, ACTIONS, apart | {"continuous_tanh_scale": 0.5}),
        "parts": (
            {"b": Box(-9, 9, (3,)), "a": Box(-9, 9, (2,))},
            Discrete(3),
            {"rnn_type": "lstm"},
        ),
        "pixels": ({"obs": Box(0, 255, (1, 20, 20), np.uint8)}, ACTIONS, {"obs_scale": 255.0}),
    }
    for case, (parts, actions, changes) in cases.items():
        config = default_cfg()
        changes |= {"encoder_mlp_layers": [6, 7], "decoder_mlp_layers": [4], "rnn_size": 3}
        changes |= {"encoder_conv_architecture": "convnet_impala", "encoder_conv_mlp_layers": [6]}
        vars(config).update(changes, nonlinearity="tanh")
        model = scrambled(create_actor_critic(config, gym.spaces.Dict(parts), actions))
        for name, tensor in model.state_dict().items():
            tensor.mul_(0.1 if "bias" in name else 1)  # or else every choice is the same
        memory = [torch.zeros(BATCH, get_rnn_size(config))]

        def act(x, model=model, memory=memory, case=case):
            seen = {"a": x[:, :2], "b": x[:, 2:]} if case == "parts" else {"obs": x}
            memory[0] = model(model.normalize_obs(seen), memory[0])["new_rnn_states"]
            return argmax_actions(model.action_distribution())

        kept = [*changes, "nonlinearity", "obs_subtract_mean", "env", "seed"]
        settings = {"config.json": {key: getattr(config, key) for key in kept}}
        saved = {"train_step": 9, "model": model.state_dict()}
        observations = pixels if case == "pixels" else VECTORS
        answers = {"action_output": "mean"} if case in ("gru", "pixels") else {}
        write(
            f"sample_factory-{case}",
            "checkpoint_p0/best.pth",
            saved,
            act,
            settings,
            observations,
            **answers,
        )


def tianshou():
    from tianshou.data import Batch
    from tianshou.utils import RunningMeanStd
    from tianshou.utils.net import continuous, discrete
    from tianshou.utils.net.common import Net

    def net(**options):
        return Net(state_shape=SIZE, hidden_sizes=[6, 7], **options)

    def save(case, module, policy, scale=None, **answers):
        def act(x):
            seen = x.numpy() if scale is None else scale.norm(x.numpy())
            chosen = policy(Batch(obs=seen, info={})).act
            return policy.map_action(np.asarray(chosen))

        saved = scrambled(module).state_dict()
        saved = saved if scale is None else {"model": saved, "obs_rms": scale}
        settings = answers.pop("settings", None)
        answers = {"activation": "relu"} | ({} if scale else {"raw_observations": True}) | answers
        write(f"tianshou-{case}", "policy.pth", saved, act, settings, **answers)

    if version("tianshou") >= "2":
        from tianshou.algorithm import DQN, SAC
        from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
        from tianshou.algorithm.modelfree.sac import SACPolicy
        from tianshou.algorithm.optim import AdamOptimizerFactory as Adam

        policy = DiscreteQLearningPolicy(model=net(action_shape=3), action_space=Discrete(3))
        save("2-dqn", DQN(policy=policy, optim=Adam(), target_update_freq=5), policy)
        options = {"action_shape": 2, "unbounded": True, "conditioned_sigma": True}
        actor = continuous.ContinuousActorProbabilistic(preprocess_net=net(), **options)
        critic = continuous.ContinuousCritic(preprocess_net=net(action_shape=2, concat=True))
        policy = SACPolicy(actor=actor, action_space=ACTIONS)
        sac = SAC(policy=policy, policy_optim=Adam(), critic=critic, critic_optim=Adam())
        save("2-sac", sac, policy, rescale="-2,2")
        return
    from tianshou import policy as policies

    scale = RunningMeanStd()
    scale.update(np.random.default_rng(0).normal(0, 0.3, (9, SIZE)))
    options = {"action_space": ACTIONS, "deterministic_eval": True}
    actor = continuous.ActorProb(
        net(activation=nn.Tanh, norm_layer=nn.LayerNorm), 2, unbounded=True
    )
    ppo = policies.PPOPolicy(
        actor, continuous.Critic(net()), None, torch.distributions.Normal, **options
    )
    save("0-ppo", ppo, ppo, scale, activation="tanh", rescale="-2,2")
    critic = continuous.Critic(net(action_shape=2, concat=True))
    actor = continuous.Actor(net(), 2, hidden_sizes=[4], max_action=2.0)
    ddpg = policies.DDPGPolicy(actor, 0, critic, 0, action_space=ACTIONS)
    settings = {"bounds.json": {"max_action": 2}}
    save("0-ddpg", ddpg, ddpg, settings=settings, config="bounds.json", rescale="-2,2")
    options = {"action_space": Discrete(3), "deterministic_eval": True, "action_scaling": False}
    actor, critic = discrete.Actor(net(), 3), discrete.Critic(net())
    a2c = policies.A2CPolicy(actor, critic, None, torch.distributions.Categorical, **options)
    save("0-a2c", a2c, a2c)
    noisy = {"linear_layer": discrete.NoisyLinear, "hidden_sizes": [4]}
    model = net(action_shape=3, num_atoms=5, softmax=True, dueling_param=(noisy, dict(noisy)))
    rainbow = policies.RainbowPolicy(model, None, num_atoms=5, target_update_freq=5)
    save("0-rainbow", rainbow, rainbow)
    quantiles = policies.QRDQNPolicy(net(action_shape=3, num_atoms=4), None, num_quantiles=4)
    save("0-qrdqn", quantiles, quantiles)


def mlagents():
    from mlagents.trainers.settings import NetworkSettings
    from mlagents.trainers.torch_entities.networks import SimpleActor
    from mlagents_envs import base_env as specs

    plain = (specs.DimensionProperty.NONE,), specs.ObservationType.DEFAULT
    sensors = [specs.ObservationSpec((size,), *plain, str(size)) for size in (2, 3)]
    cases = {
        "lstm-branches": (specs.ActionSpec(0, (3, 2)), NetworkSettings.MemorySettings(4, 6), False),
        "sac": (specs.ActionSpec(2, ()), None, True),
        "hybrid": (specs.ActionSpec(2, (3,)), None, False),
    }
    for case, (actions, memory, sac) in cases.items():
        settings = NetworkSettings(normalize=True, hidden_units=6, memory=memory)
        actor = scrambled(SimpleActor(sensors, settings, actions, sac, sac))
        state = [torch.zeros(1, BATCH, 6)]

        def act(x, actor=actor, state=state, actions=actions):
            encoded, state[0] = actor.network_body([x[:, :2], x[:, 2:]], memories=state[0])
            legal = torch.ones(BATCH, sum(actions.discrete_branches))
            *_, smooth, chosen = actor.action_model.get_action_out(encoded, legal)
            return chosen if smooth is None else smooth

        answers = {"action_output": "continuous"} if case == "hybrid" else {}
        write(f"ml_agents-{case}", "checkpoint.pt", {"Policy": actor.state_dict()}, act, **answers)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
