agent:
  class: PPO
  experiment:
    checkpoint_interval: 0
    write_interval: 0
  observation_preprocessor: RunningStandardScaler
memory:
  class: RandomMemory
  memory_size: 4
models:
  policy:
    class: GaussianMixin
    network:
    - activations: elu
      input: OBSERVATIONS
      layers:
      - 6
      - 7
      name: net
    output: tanh(ACTIONS)
  separate: false
  value:
    class: DeterministicMixin
    network:
    - activations: elu
      input: OBSERVATIONS
      layers:
      - 6
      - 7
      name: net
    output: ONE
seed: 0
trainer:
  class: SequentialTrainer
  timesteps: 1
