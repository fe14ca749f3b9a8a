actor:
  activation: relu
  distribution_cfg:
    class_name: GaussianDistribution
  hidden_dims:
  - 256
  - 256
  network_cfg:
    activation: crelu
    class_name: MLP
    hidden_dims:
    - 6
    - 7
    last_activation: tanh
