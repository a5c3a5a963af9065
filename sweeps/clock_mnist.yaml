# Slow clients: FedAvg waits for them, a deadline drops them, and FedBuff takes their updates late.
# Each method's rounds add up to about the same virtual time.
preset: laptop
weighting: size
dataset: mnist
model: mlp
image_size: 14
clients: 100
alpha: 0.3
clients_per_round: 10
local_steps: 5
test_samples: 2000
landscape: false
clock: {step_seconds: "lognormal(1, 1)"}
seeds: [0, 1, 2]
tune: {lr: [0.05, 0.1, 0.2, 0.4, 0.8]}
methods:
  - {name: FedAvg, method: fedavg, rounds: 20}
  - {name: FedAvg with a deadline, method: fedavg, clock.deadline: 10, rounds: 56, eval_every: 2}
  - {name: FedBuff, method: fedbuff, fedbuff.buffer: 5, rounds: 132, eval_every: 4}
