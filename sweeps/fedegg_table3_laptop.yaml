# FedEGG's Table 3 on CIFAR-10, at the size of the laptop preset of recipes/fedegg_cifar10.py, on resnet18.a1_in1k.
preset: laptop
weighting: uniform
batchnorm: frozen
dataset: cifar10
alpha: 0.1
image_size: 32
extra_methods: afl+refit
rounds: 40
clients_per_round: 4
local_steps: 8
batch_size: 16
lr: 0.02
lr_decay: 0.96
guide_images: 250
fedegg: {steps: 8, batch_size: 32, client_samples: 16, guiding_samples: 128}
eval_every: 40
landscape: false
seeds: [0, 1, 2]
methods: [scaffold, scaffold+fedegg, fedprox, fedprox+fedegg, fednova, fednova+fedegg]
