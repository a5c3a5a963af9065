# FedEGG, Table 2: the baselines on CIFAR-10 and -100, non-IID and IID. Compare with --last 50.
preset: paper
methods: [fedavg, scaffold, fedprox, fednova, feddyn, feddc, fedftg, fedegg]
cases:
  - {dataset: cifar10, alpha: 0.1}
  - {dataset: cifar10, alpha: 10}
  - {dataset: cifar100, alpha: 0.01}
  - {dataset: cifar100, alpha: 100}
