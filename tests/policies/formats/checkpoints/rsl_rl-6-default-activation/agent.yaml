actor:
  activation: relu
  distribution_cfg:
    class_name: HeteroscedasticGaussianDistribution
  hidden_dims:
  - 256
  - 256
  network_cfg:
    class_name: MLP
    hidden_dims:
    - 6
    - 7
    last_activation: softplus
