actor:
  activation: swish
  distribution_cfg:
    class_name: HeteroscedasticGaussianDistribution
  hidden_dims:
  - 6
  obs_normalization: true
