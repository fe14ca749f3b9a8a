"""Writes these folders with the training libraries themselves: `python write.py FUNCTION`.

Run it once for each version, in an environment of its own: rsl-rl-lib 2.3.3, 3.1.0 and 6.1.0;
rl-games 1.6.5; skrl 1.4.3 and 2.1.1; sample-factory 2.1.1; tianshou 0.5.1 and 2.1.0;
mlagents 1.1.0; and brax 0.14.2 with flax 0.12.8. The functions whose names end in "_settings" need
only the latest of those versions.

Each folder's expected.npz has observations (steps, batch, ...), the library's actions along them,
the checkpoint's name, and the keywords that `load_policy` needs.
"""

import copy
import json
import pickle
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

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
        elif isinstance(content, bytes):
            (folder / file).write_bytes(content)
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


def rsl_rl_settings():
    from rsl_rl.models import MLPModel
    from tensordict import TensorDict

    def seen(x):
        return TensorDict({"x": x}, [BATCH])

    cases = {
        "last-activation": ("Gaussian", {"activation": "crelu", "last_activation": "tanh"}),
        "default-activation": ("HeteroscedasticGaussian", {"last_activation": "softplus"}),
    }
    for case, (kind, network) in cases.items():
        actor = {
            "hidden_dims": [256, 256],
            "activation": "relu",
            "network_cfg": {"class_name": "MLP", "hidden_dims": [6, 7], **network},
            "distribution_cfg": {"class_name": f"{kind}Distribution"},
        }
        model = MLPModel(seen(VECTORS[0]), {"actor": ["x"]}, "actor", 2, **copy.deepcopy(actor))
        saved = {"actor_state_dict": scrambled(model).state_dict(), "iter": 9, "infos": None}
        settings = {"agent.yaml": {"actor": actor}}
        write(f"rsl_rl-6-{case}", "model_9.pt", saved, lambda x, m=model: m(seen(x)), settings)


def rl_games_settings():
    from rl_games.algos_torch import players

    memory = torch.randint(0, 256, VECTORS.shape, dtype=torch.uint8)
    cases = {
        "uint8": ("discrete", Discrete(3), Box(0, 255, (SIZE,), np.uint8), memory),
        "choices": ("multi_discrete", gym.spaces.Tuple([Discrete(3), Discrete(2)]), SPACE, VECTORS),
    }
    for case, (kind, actions, space, observations) in cases.items():
        mlp = {"units": [6, 7], "activation": "tanh", "initializer": {"name": "default"}}
        network = {"name": "actor_critic", "space": {kind: None}, "mlp": mlp}
        params = {"model": {"name": f"{kind}_a2c"}, "network": network}
        spaces = {"observation_space": space, "action_space": actions}
        config = {"env_name": "", "env_info": spaces, "device_name": "cpu", "normalize_input": True}
        player = players.PpoPlayerDiscrete(params | {"config": config})
        player.has_batch_dimension = True
        state = scrambled(player.model).state_dict()
        if case == "uint8":
            state["running_mean_std.running_mean"].fill_(0.5)
            state["running_mean_std.running_var"].fill_(0.02)
        write(
            f"rl_games-{case}",
            "run.pth",
            {"model": state},
            lambda x, p=player: p.get_action(x, True),
            {"config.yaml": {"params": params}},
            observations,
        )


def skrl_settings():
    from skrl.utils.runner.torch import Runner

    scaler = "RunningStandardScaler"
    plain = [{"name": "net", "input": "OBSERVATIONS", "layers": [6, 7], "activations": "elu"}]
    blocks = [
        {"name": "embed", "input": "OBSERVATIONS", "layers": [4]},
        {"name": "net", "input": "embed", "layers": [6, {"linear": 7}]},
    ]
    blocks[1]["activations"] = ["leaky_relu", "softsign"]
    options = {"clip_threshold": 1.5, "epsilon": 0.3}
    both = {"observation_preprocessor": scaler, "state_preprocessor": scaler}
    cases = {
        "critic-scaled": ({}, both | {"observation_preprocessor": None}),
        "scaler-options": ({}, both | {"observation_preprocessor_kwargs": options}),
        "old-names": ({}, {"state_preprocessor": scaler, "state_preprocessor_kwargs": options}),
        "reads-states": ({"network": [plain[0] | {"input": "STATES"}]}, both),
        "blocks": ({"network": blocks}, {}),
        "categorical": ({"class": "CategoricalMixin"}, {}),
        "shared": ({"output": "tanh(ACTIONS)"}, {"observation_preprocessor": scaler}),
    }
    for case, (changes, scaling) in cases.items():
        policy = {"class": "GaussianMixin", "network": plain, "output": "ACTIONS"} | changes
        value = {"class": "DeterministicMixin", "network": plain, "output": "ONE"}
        experiment = {"write_interval": 0, "checkpoint_interval": 0}
        settings = {
            "seed": 0,
            "memory": {"class": "RandomMemory", "memory_size": 4},
            "models": {"separate": case != "shared", "policy": policy, "value": value},
            "agent": {"class": "PPO", "experiment": experiment, **scaling},
            "trainer": {"class": "SequentialTrainer", "timesteps": 1},
        }
        env = SimpleNamespace(observation_space=SPACE, state_space=SPACE, close=lambda: None)
        vars(env).update(device="cpu", num_envs=1, num_agents=1)
        env.action_space = Discrete(3) if case == "categorical" else ACTIONS
        agent = Runner(env, copy.deepcopy(settings)).agent
        parts = {k: v for k, v in agent.checkpoint_modules.items() if k != "optimizer"}
        saved = {name: scrambled(part).state_dict() for name, part in parts.items()}

        def act(x, agent=agent):
            inputs = {
                "observations": agent._observation_preprocessor(x),
                "states": agent._state_preprocessor(x),
            }
            outputs = agent.policy.act(inputs, role="policy")[1]
            if "net_output" in outputs:
                return outputs["net_output"].argmax(1)
            return outputs["mean_actions"]

        plain_data = json.loads(json.dumps(settings))  # so that YAML needs no aliases
        answers = {"rescale": "no"} if case == "shared" else {}
        write(f"skrl-2-{case}", "agent.pt", saved, act, {"agent.yaml": plain_data}, **answers)


def sample_factory_settings():
    from sample_factory.algo.utils.action_distributions import argmax_actions
    from sample_factory.cfg.arguments import default_cfg
    from sample_factory.model.actor_critic import create_actor_critic

    config = default_cfg()
    changes = {"use_rnn": False, "encoder_mlp_layers": [6], "nonlinearity": "tanh"}
    vars(config).update(changes)
    actions = gym.spaces.Tuple([Discrete(3), Discrete(2)])
    model = scrambled(create_actor_critic(config, gym.spaces.Dict(obs=SPACE), actions))

    def act(x):
        model(model.normalize_obs({"obs": x}), torch.zeros(BATCH, 1))
        return torch.stack(
            [argmax_actions(x) for x in model.action_distribution().distributions], 1
        )

    saved = {"model": model.state_dict()}
    write("sample_factory-tuple", "best.pth", saved, act, {"config.json": changes}, choices=[3, 2])


def tianshou_settings():
    from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
    from tianshou.algorithm.modelfree.sac import SACPolicy
    from tianshou.data import Batch
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.continuous import ContinuousActorProbabilistic

    def normal(parameters):
        return torch.distributions.Independent(torch.distributions.Normal(*parameters), 1)

    tanh = {"action_bound_method": "tanh"}
    cases = {  # the algorithm, and the keywords of the network, the actor and the policy
        "bounded": ("PPO", {}, {"max_action": 2}, {}),
        "softmax": ("PPO", {"softmax": True}, {"unbounded": True, "conditioned_sigma": True}, tanh),
        "sac-alone": ("SAC", {}, {"unbounded": True}, {}),
    }
    for case, (algorithm, of_net, of_actor, of_policy) in cases.items():
        net = Net(state_shape=SIZE, hidden_sizes=[6], **of_net)
        actor = ContinuousActorProbabilistic(preprocess_net=net, action_shape=2, **of_actor)
        if algorithm == "SAC":
            policy = SACPolicy(actor=actor, action_space=ACTIONS)
        else:
            options = {"dist_fn": normal, "deterministic_eval": True, **of_policy}
            policy = ProbabilisticActorPolicy(actor=actor, action_space=ACTIONS, **options)
        keywords = {"algorithm": algorithm, "activation": "relu"} | of_net | of_actor | of_policy
        write(
            f"tianshou-2-{case}",
            "policy.pth",
            scrambled(policy).state_dict(),
            lambda x, p=policy: p.map_action(p(Batch(obs=x.numpy(), info={})).act.numpy()),
            {"keywords.json": keywords},
            config="keywords.json",
            rescale="-2,2",
            raw_observations=True,
        )


def scrambled_tree(tree):
    import jax

    return jax.tree.map(lambda x: jax.numpy.asarray(0.6 * torch.randn(x.shape).numpy()), tree)


def brax():
    import jax
    from brax.training.acme import running_statistics
    from brax.training.agents.apg import networks as apg
    from brax.training.agents.ars import networks as ars
    from brax.training.agents.ppo import networks as ppo
    from flax import linen

    key = jax.random.key(0)
    history = 2 * VECTORS.numpy().reshape(-1, SIZE) + 1

    def save(case, params, act, settings=None, **answers):
        """The file is what `brax.io.model.save_params` writes."""
        content = pickle.dumps(params)
        write(
            f"brax-{case}", "params.pkl", content, lambda x: act(x.numpy())[0], settings, **answers
        )

    def statistics(batch):
        empty = running_statistics.init_state(jax.tree.map(lambda x: x[0], batch))
        return running_statistics.update(empty, batch)

    normalizing = {"preprocess_observations_fn": running_statistics.normalize}
    sizes = {"policy_hidden_layer_sizes": [6, 7], "value_hidden_layer_sizes": [3]}
    networks = ppo.make_ppo_networks(SIZE, 2, **normalizing, **sizes)
    policy, value = (x.init(key) for x in (networks.policy_network, networks.value_network))
    params = statistics(history), scrambled_tree(policy), value
    act = ppo.make_inference_fn(networks)(params, deterministic=True)
    save("ppo", params, lambda x: act(x, key), activation="swish", normalize="params.pkl")

    options = sizes | {"distribution_type": "normal", "mean_clip_scale": 3.0}
    options |= {"policy_obs_key": "noisy", "state_dependent_std": True}
    shapes = {"noisy": (SIZE,), "state": (SIZE,)}
    networks = ppo.make_ppo_networks(shapes, 2, **normalizing, **options, activation=linen.gelu)
    policy = scrambled_tree(networks.policy_network.init(key))
    params = statistics({"noisy": history, "state": -history}), policy
    act = ppo.make_inference_fn(networks)(params, deterministic=True)
    config = {"network_factory_kwargs": options | {"activation": "gelu"}}
    settings = {"ppo_network_config.json": config | {"normalize_observations": True}}
    save("normal", params, lambda x: act({"noisy": x}, key), settings)

    networks = apg.make_apg_networks(SIZE, 2, hidden_layer_sizes=[6, 7])
    params = statistics(history), scrambled_tree(networks.policy_network.init(key))
    act = apg.make_inference_fn(networks)(params, deterministic=True)
    save("apg", params, lambda x: act(x, key), activation="elu", raw_observations=True)

    network = ars.make_policy_network(SIZE, 2, **normalizing)
    params = statistics(history), scrambled_tree(network.init(key))
    act = ars.make_inference_fn(network)(params)
    save("ars", params, lambda x: act(x, key), normalize="params.pkl")


def flax():
    import jax
    import optax
    from flax import core, linen, serialization
    from flax.training.train_state import TrainState

    class Actor(linen.Module):
        @linen.compact
        def __call__(self, x):
            for _ in range(11):  # so that Dense_10 sorts before Dense_2
                x = linen.gelu(linen.Dense(4)(x))
            self.param("log_std", linen.initializers.zeros, (2,))
            return linen.tanh(linen.Dense(2, name="mean")(x)), linen.Dense(1, name="critic")(x)

    class QNetwork(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(3)(linen.relu(linen.Dense(6)(x)))

    actor, x = Actor(), VECTORS[0].numpy()
    weights = jax.tree.map(lambda x: 1.3 * x, actor.init(jax.random.key(0), x))
    write(
        "flax-pickle",
        "params.pkl",
        pickle.dumps({"network": core.freeze(weights), "returns": np.arange(3.0)}),
        lambda x: actor.apply(weights, x.numpy())[0],
        activation="gelu,tanh",
        rescale="no",
        raw_observations=True,
    )
    network = QNetwork()
    params = scrambled_tree(network.init(jax.random.key(0), x))
    state = TrainState.create(apply_fn=network.apply, params=params, tx=optax.adam(0.1))
    write(
        "flax-msgpack",
        "state.msgpack",
        serialization.to_bytes(state),
        lambda x: network.apply(params, x.numpy()).argmax(1),
        activation="relu",
        action_output="logits",
        raw_observations=True,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
