"""Trains the policies in this folder with d3rlpy, on the first 30 of the episodes that it saves.

d3rlpy pins an old Gymnasium, so run this from an environment of its own. It was run with 2.8.1.
"""

from pathlib import Path

import d3rlpy
import numpy as np
from d3rlpy import algos, dataset, models

HERE, EPISODES, MEMBERS, STEPS = Path(__file__).parent, 90, 30, 8
rng = np.random.default_rng(0)
observations = rng.normal(size=(EPISODES * STEPS, 6)).astype(np.float32)
actions = (observations[:, :3] + rng.gumbel(size=(len(observations), 3))).argmax(axis=1)
rewards = (actions == observations[:, :3].argmax(axis=1)).astype(np.float32)
terminals = np.arange(len(actions)) % STEPS == STEPS - 1
logs = {"observations": observations, "actions": actions, "rewards": rewards}
np.savez_compressed(HERE / "episodes.npz", **logs, terminals=terminals)

members = dataset.MDPDataset(*(x[: MEMBERS * STEPS] for x in (*logs.values(), terminals)))
for name, config in (("bcq", algos.DiscreteBCQConfig), ("cql", algos.DiscreteCQLConfig)):
    d3rlpy.seed(0)
    encoder = models.VectorEncoderFactory([32, 32])
    learner = config(encoder_factory=encoder, learning_rate=3e-3, batch_size=64).create()
    silent = d3rlpy.logging.NoopAdapterFactory()
    learner.fit(members, 1000, 1000, logger_adapter=silent, show_progress=False)
    learner.save(HERE / f"{name}.d3")
