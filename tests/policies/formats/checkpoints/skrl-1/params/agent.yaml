models:
  policy:
    network:
    - activations: elu
      input: STATES
      layers:
      - 6
      - 7
      name: net
    output: 2 * tanh(ACTIONS)
