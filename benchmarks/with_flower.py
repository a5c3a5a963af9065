"""FedAvg in Flower, with a Ray actor a core. A node for each place in the cohort spares it idle nodes."""

import os
import sys
import time
from functools import cache
from typing import Any

import torch
import workload
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

client_app, server_app = ClientApp(), ServerApp()


@cache
def resident(path: str) -> dict[str, Any]:
    """Loaded once in each actor."""
    torch.set_num_threads(1)
    return dict(torch.load(path, weights_only=False, mmap=True))


@client_app.train()
def train(message: Message, context: Context) -> Message:
    import with_flower  # this function travels by value, and would bring a fresh cache each time

    task = with_flower.resident(message.content["config"]["task"])
    network = task["network"].eval()
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    size = workload.train_locally(network, task, message.content["config"]["client"])
    content = {"arrays": ArrayRecord(network.state_dict()), "metrics": MetricRecord({"num-examples": size})}
    return Message(RecordDict(content), reply_to=message)


@server_app.main()
def serve(grid: Any, context: Context) -> None:
    task, seconds, strategy = workload.load(), [], FedAvg()
    arrays = ArrayRecord(task["network"].state_dict())
    grid.pull_interval = 0.02
    while len(nodes := list(grid.get_node_ids())) < len(task["cohorts"][0]):
        time.sleep(0.1)
    for number, cohort in enumerate(task["cohorts"], 1):
        began = time.perf_counter()
        largest_first = sorted(cohort, key=lambda client: -len(task["clients"][client]))
        configs = [ConfigRecord({"task": sys.argv[1], "client": client}) for client in largest_first]
        messages = [
            Message(RecordDict({"arrays": arrays, "config": config}), node, "train")
            for node, config in zip(nodes, configs, strict=True)
        ]
        arrays, _ = strategy.aggregate_train(number, grid.send_and_receive(messages))
        seconds.append(time.perf_counter() - began)
    workload.report(seconds, arrays.to_torch_state_dict())


if __name__ == "__main__":
    start = {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": start}
    run_simulation(server_app, client_app, len(workload.load()["cohorts"][0]), backend_config=backend)
