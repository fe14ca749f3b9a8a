"""The peer's program for `evaluate`: FILE ENV EPISODES ENVIRONMENTS THREADS SEED."""

import json
import sys


def main(file: str, env: str, episodes: int, envs: int, threads: int, seed: int) -> None:
    import torch
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(threads)
    model, copies = SAC.load(file, device="cpu"), make_vec_env(env, envs, seed=seed)
    returns, _ = evaluate_policy(model, copies, episodes, return_episode_rewards=True)
    assert isinstance(returns, list)
    sys.stdout.write("\n" + json.dumps([float(value) for value in returns]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
