train:
  params:
    model:
      name: continuous_a2c_logstd
    network:
      mlp:
        activation: elu
        initializer: &id001
          name: default
        units:
        - 6
        - 7
      name: actor_critic
      space:
        continuous:
          fixed_sigma: true
          mu_activation: None
          mu_init: *id001
          sigma_activation: None
          sigma_init:
            name: const_initializer
            val: 0
