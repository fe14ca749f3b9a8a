agent:
  class: PPO
  experiment:
    checkpoint_interval: 0
    write_interval: 0
memory:
  class: RandomMemory
  memory_size: 4
models:
  policy:
    class: CategoricalMixin
    network:
    - activations: elu
      input: OBSERVATIONS
      layers:
      - 6
      - 7
      name: net
    output: ACTIONS
  separate: true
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
