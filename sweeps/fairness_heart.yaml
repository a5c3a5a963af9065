# q-FFL beside FedAvg on four hospitals. Run it from the checkout, and compare with --columns clients/test/accuracy_min.
preset: laptop
model: {class_path: "recipes/hospitals_heart.py:LogisticRegression"}
data: {class_path: fl_lightning.data.Tables, init_args: {download: heart, scale_by: all, batch_size: 512}}
rounds: 100
eval_every: 100
local_steps: 1
weighting: uniform
seeds: [0, 1, 2]
holdout: 0.33
metric: clients/test/accuracy_min
tune: {lr: [0.01, 0.03, 0.1, 0.3, 1]}
methods: [fedavg, {method: qfedavg, qfedavg.q: 5}]
