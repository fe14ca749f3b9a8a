actor:
  activation: swish
  distribution_cfg:
    class_name: GaussianDistribution
  hidden_dims:
  - 6
  obs_normalization: true
  rnn_hidden_dim: 3
