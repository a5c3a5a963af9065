# FedEGG against FedAvg at the laptop preset of recipes/fedegg_cifar10.py.
preset: laptop
weighting: uniform
batchnorm: frozen
dataset: cifar10
alpha: 0.1
model: resnet18.tv_in1k
image_size: 32
extra_methods: afl+refit
refit: {classifier: lda}
rounds: 40
clients_per_round: 4
local_steps: 8
batch_size: 16
lr: 0.003
lr_decay: 0.96
eval_every: 5
guide_images: 250
fedegg: {steps: 8, batch_size: 32, client_samples: 16, guiding_samples: 128}
seeds: [0, 1, 2]
methods: [fedavg, fedegg]
