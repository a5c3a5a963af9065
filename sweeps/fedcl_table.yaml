# FedCL beside its baselines, in the paper's setting.
preset: laptop
model: cnn
image_size: 28
clients: 20
alpha: 0.1
clients_per_round: 10
local_steps: 20
weighting: size
batchnorm: average
rounds: 200
lr: 0.01
seeds: [0, 1, 2]
methods: [fedavg, fedprox, feddistill, fedgen, fedcl]
cases:
  - {dataset: mnist, train_fraction: 0.5}
  - {dataset: emnist, train_fraction: 0.1}
