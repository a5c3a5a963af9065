# FedEGG against FedAvg at the recipes' laptop presets, over three paired seeds: the table in docs/fedegg.md.
preset: laptop
methods: [fedavg, fedegg]
seeds: [0, 1, 2]
cases:
  - {dataset: cifar100, alpha: 0.01, image_size: 64, rounds: 20, lr: 0.04, lr_decay: 0.93, eval_every: 10}
  - {dataset: cifar10, alpha: 0.1, image_size: 32, rounds: 40, lr: 0.02, lr_decay: 0.96, eval_every: 5}
extra_methods: afl+refit
clients_per_round: 4
local_steps: 8
batch_size: 16
guide_images: 250
fedegg: {steps: 8, batch_size: 32, client_samples: 16, guiding_samples: 128}
