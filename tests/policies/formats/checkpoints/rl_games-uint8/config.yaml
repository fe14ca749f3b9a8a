params:
  model:
    name: discrete_a2c
  network:
    mlp:
      activation: tanh
      initializer:
        name: default
      units:
      - 6
      - 7
    name: actor_critic
    space:
      discrete: null
