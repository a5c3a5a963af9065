"""FedAvg as a plain loop on one thread."""

import copy

import torch
import workload

torch.set_num_threads(1)
task, seconds = workload.load(), []
network = copy.deepcopy(task["network"]).eval()
for cohort in task["cohorts"]:
    began, samples = workload.now(), 0
    start = copy.deepcopy(network.state_dict())
    sums = [torch.zeros_like(parameter) for parameter in network.parameters()]
    for client in cohort:
        network.load_state_dict(start)
        samples += (size := workload.train_locally(network, task, client))
        for total, parameter in zip(sums, network.parameters(), strict=True):
            total.add_(parameter.data, alpha=size)
    for total, parameter in zip(sums, network.parameters(), strict=True):
        parameter.data.copy_(total / samples)
    seconds.append(workload.now() - began)
workload.report(seconds, network.state_dict())
