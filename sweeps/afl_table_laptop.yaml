# Two columns of AFL's main table for a CPU: the baselines get 10 rounds, each with its learning rate tuned.
preset: laptop
model: resnet18.a1_in1k
image_size: 224
freeze_backbone: true
batchnorm: frozen
augment: false
weighting: size
clients: 100
clients_per_round: 100
rounds: 10
local_epochs: 1
batch_size: 64
eval_every: 2
landscape: false
seeds: [0, 1, 2]
tune: {lr: [0.25, 1, 4, 16]}
methods:
  - fedavg
  - fedprox
  - fedgen
  - feddyn
  - fedntd
  - feddisco
  - {name: afl, method: afl, lr: 0}  # it has no learning rate to tune
cases:
  - {dataset: cifar100, alpha: 0.1}
  - {dataset: cifar100, alpha: 0.01}
