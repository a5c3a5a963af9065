# FedCL with its default arguments, in the setting of sweeps/fedcl_mnist.yaml.
preset: laptop
dataset: mnist
train_fraction: 0.5
model: cnn
image_size: 28
clients: 20
alpha: 0.1
clients_per_round: 10
local_steps: 20
weighting: size
batchnorm: average
rounds: 200
eval_every: 4
landscape: false
seeds: [0, 1, 2]
tune: {lr: [0.01, 0.03, 0.1, 0.3]}
methods: [fedcl]
