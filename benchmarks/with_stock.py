"""FedAvg as one writes it by hand on Lightning: a stock Trainer for each local training, in one process."""

import copy
import logging
import warnings

import lightning as L
import modules
import torch
import workload
from torch.utils.data import DataLoader, Subset, TensorDataset

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
warnings.simplefilter("ignore")
torch.set_num_threads(1)
task, seconds = workload.load(), []
module = modules.WithHook(task["network"].eval(), task["lr"])  # BatchNorm statistics stay frozen
pool = TensorDataset(task["images"].clone(), task["labels"].clone())
for cohort in task["cohorts"]:
    began, start = workload.now(), copy.deepcopy(module.state_dict())
    mean = {name: torch.zeros_like(value, dtype=torch.float32) for name, value in start.items()}
    samples = sum(len(task["clients"][client]) for client in cohort)
    for rows in (task["clients"][client].tolist() for client in cohort):
        module.load_state_dict(start)
        L.Trainer(max_epochs=1, devices=1, barebones=True).fit(
            module, DataLoader(Subset(pool, rows), task["batch_size"], shuffle=True)
        )
        for name, value in module.state_dict().items():
            mean[name] += value.to(mean[name]) * (len(rows) / samples)
    module.load_state_dict(mean)
    seconds.append(workload.now() - began)
workload.report(seconds, module.network.state_dict())
