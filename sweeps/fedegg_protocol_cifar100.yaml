# sweeps/fedegg_protocol.yaml on CIFAR-100, with BatchNorm's statistics frozen. Compare with --last 6.
preset: laptop
dataset: cifar100
model: resnet18.tv_in1k
image_size: 32
clients: 100
alpha: 0.01
dirichlet_cap: true
rounds: 24
clients_per_round: 10
local_steps: 5
batch_size: 32
lr_milestones: [18]
weighting: uniform
batchnorm: frozen
guide_data: imagenet-or-tiny
guide_images: 64
fedegg: {steps: 12, batch_size: 64, client_samples: 32, guiding_samples: 256}
eval_every: 2
test_samples: 2000
landscape: false
seeds: [0, 1, 2]
lr: 0.01  # for both methods, the best of 0.003, 0.01 and 0.02 on held-out training data
methods:
  - {name: FedAvg, method: fedavg}
  - {name: FedEGG, method: fedegg, guide_level: low}
  - {name: "FedEGG, half the classes random", method: fedegg, guide_level: medium}
  - {name: "FedEGG, all classes random", method: fedegg, guide_level: high}
