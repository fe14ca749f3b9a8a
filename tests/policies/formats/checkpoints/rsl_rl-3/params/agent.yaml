clip_actions: null
policy:
  activation: elu
  actor_hidden_dims:
  - 6
  - 7
  actor_obs_normalization: true
  critic_hidden_dims:
  - 3
  rnn_type: gru
seed: 42
