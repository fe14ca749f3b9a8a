"""A small robot for tracing from motion: six sprung joints that a policy drives in a rhythm."""

import gymnasium as gym
import numpy as np
from support import box

JOINTS = 6


class Puppet(gym.Env):
    """It observes its angles, their velocities and a clock, and is pushed at random."""

    observation_space = box(2 * JOINTS + 3, bound=50)
    action_space = box(JOINTS, bound=50)

    def __init__(self, stiffness=0.3, steps=150):
        self.stiffness = stiffness
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angles = self.np_random.normal(0, 0.1, JOINTS)
        self.velocities = np.zeros(JOINTS)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.velocities = 0.4 * self.velocities + self.stiffness * (action - self.angles)
        if self.np_random.random() < 0.1:
            self.velocities += self.np_random.normal(0, 0.01, JOINTS)
        self.angles = self.angles + self.velocities
        self.age += 1
        reward = float(np.abs(self.angles).max() < 20)
        return self.observe(), reward, False, self.age == self.steps, {}

    def observe(self):
        phase = 2 * np.pi * self.age / 40
        clock = 2 * np.sin(phase * np.arange(1, 4) + 1)
        return np.concatenate([self.angles, self.velocities, clock], dtype=np.float32)
