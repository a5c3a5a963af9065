"""Time fl_lightning beside pfl-research and Flower, or a plain loop, in turn, on the same data, model and local work.

Peers that this environment lacks are installed into benchmarks/.peers, on top of its torch. Flower runs in a network
namespace that has only loopback, so it needs Linux with `unshare` and `ip`.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from memory import run_measured
from peers import python_for

from fl_common.limits import core_count
from fl_lightning import partition
from fl_lightning.core.plan import ClientInfo, Plan
from fl_lightning.data import catalog
from fl_lightning.experiment.models import Inputs, build_network
from fl_lightning.experiment.settings import Settings

HERE = Path(__file__).resolve().parent
WARM_UP_ROUNDS = 2
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]),
    # The allocator settings that fl_lightning makes for itself.
    "MALLOC_MMAP_THRESHOLD_": str(64 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


@dataclass(frozen=True)
class Workload:
    model: str
    clients: int
    cohort: int
    batch_size: int
    lr: float
    rounds: int
    client_size: int | None = None  # None: sizes from Dir(0.1)


WORKLOADS = {
    "lenet": Workload("lenet5", 1000, 50, 10, 0.1, 20, 50),
    "mlp": Workload("mlp", 1000, 50, 10, 0.05, 20, 50),
    "cnn": Workload("cifar-cnn", 1000, 50, 10, 0.05, 7, 50),
    "resnet": Workload("resnet18.a1_in1k", 100, 10, 32, 0.01, 7, 160),
    "uneven": Workload("cifar-cnn", 200, 20, 32, 0.05, 7),
}
# Ours, each with what with_trainer.py turns on.
OURS = {
    "compiled": "compile",
    "eager": "",
    "compiled+trim": "compile,trim",
    "eager+trim": "trim",
    "trainer-loop": "hooks,one",  # beside "stock"
}
SIMULATORS = {
    "cpu": ("pfl", "compiled", "eager", "compiled+trim", "eager+trim", "flower"),
    "gpu": ("pfl", "compiled", "eager", "compiled+trim", "loop"),
}


class Turn(NamedTuple):
    round_seconds: float
    capture_seconds: float
    peak_memory: float
    accuracy: float


def synthetic_data(path: Path) -> str:
    """Noise in CIFAR-10's shape, brighter from class to class. It times the same, and needs no download."""
    rng, arrays = np.random.default_rng(0), dict[str, Any]()
    for split, count in (("train", 50_000), ("test", 500)):
        labels = arrays[f"y_{split}"] = rng.integers(10, size=count, dtype=np.uint8)
        arrays[f"x_{split}"] = (
            rng.integers(128, size=(count, 32, 32, 3), dtype=np.uint8) + 12 * labels[:, None, None, None]
        )
    np.savez(path, **arrays)
    return str(path)


def prepare(load: Workload, splits: catalog.Splits, folder: Path, *, pretrained: bool) -> dict[str, Any]:
    inputs = Inputs.choose(Settings(model=load.model), list(splits.train.classes), 32, 3)
    assert splits.test is not None
    (images, labels), test = (
        inputs.view_of(part).batch(np.arange(len(part)), torch.device("cpu"), training=False)
        for part in (splits.train, splits.test)
    )
    if load.client_size:
        parts = [
            part[np.random.default_rng(0).permutation(len(part))[: load.client_size]]
            for part in partition.iid(labels, load.clients)
        ]
    else:
        parts = partition.dirichlet(labels, load.clients, 0.1)
    plan = Plan([ClientInfo(len(part)) for part in parts], load.rounds, load.cohort)
    task = {
        "network": build_network(Settings(model=load.model, pretrained=pretrained), inputs),
        "images": images,
        "labels": labels,
        "clients": [torch.from_numpy(part) for part in parts],
        "cohorts": [plan.draw_cohort(number, range(load.clients))[0] for number in range(1, load.rounds + 1)],
        "lr": load.lr,
        "batch_size": load.batch_size,
    }
    torch.save(task, folder / "task.pt")
    return task | {"test": test}


def command(simulator: str, folder: Path, out: Path, options: argparse.Namespace) -> list[Any]:
    if simulator in OURS:
        return [sys.executable, HERE / "with_trainer.py", folder / "task.pt", out, OURS[simulator]]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={core_count()}", "--master-addr=127.0.0.1"]
    isolated = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    return [
        *(isolated if simulator == "flower" else []),
        options.python,
        *(launcher if simulator == "pfl" and options.accelerator == "cpu" else []),
        *(HERE / f"with_{simulator}.py", folder / "task.pt", out),
    ]


def measure(simulator: str, task: dict[str, Any], folder: Path, options: argparse.Namespace) -> Turn:
    out = Path(tempfile.mkdtemp(dir=folder))
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    visible = {"CUDA_VISIBLE_DEVICES": first_gpu if options.accelerator == "gpu" else ""}
    peak = run_measured(command(simulator, folder, out, options), os.environ | ENVIRONMENT | visible)
    seconds, state = json.loads((out / "seconds.json").read_text()), torch.load(out / "weights.pt", "cpu")
    network, (images, labels) = task["network"].eval(), task["test"]
    network.load_state_dict(state)
    with torch.no_grad():
        accuracy = float(
            (torch.cat([network(batch).argmax(1) for batch in images.split(250)]) == labels).float().mean()
        )
    return Turn(float(np.median(seconds["rounds"][WARM_UP_ROUNDS:])), seconds["capture"], peak, accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--accelerator", choices=SIMULATORS, default="cpu", help="all cores, or one GPU")
    parser.add_argument("--simulators", nargs="+", choices=[*OURS, "pfl", "flower", "loop", "stock"])
    parser.add_argument("--repeats", type=int, default=3, help="turns that each simulator gets, in alternation")
    parser.add_argument("--rounds", type=int, help="instead of each workload's own")
    parser.add_argument("--synthetic", action="store_true", help="random images and weights, which need no download")
    parser.add_argument("--no-install", action="store_true", help="stop if a peer is missing")
    options = parser.parse_args()
    options.simulators = options.simulators or SIMULATORS[options.accelerator]
    options.python = python_for(options.simulators, install=not options.no_install)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled"  # so that the first turn compiles
        if options.synthetic:
            options.dataset = synthetic_data(Path(folder, "synthetic.npz"))
        splits = catalog.load(options.dataset, options.data)
        print(
            "| Workload | Simulator | Seconds a round | The first's over it | Seconds to capture | Peak GB | Accuracy |"
        )
        print("|---" * 7 + "|")
        for name in options.workloads:
            run_workload(name, splits, Path(folder), options)


def run_workload(name: str, splits: catalog.Splits, folder: Path, options: argparse.Namespace) -> None:
    load = replace(WORKLOADS[name], rounds=options.rounds or WORKLOADS[name].rounds)
    task = prepare(load, splits, folder, pretrained=not options.synthetic)
    chosen = [own for own in options.simulators if "trim" not in own or name == "resnet"]  # nothing else overhangs
    turns: dict[str, list[Turn]] = {simulator: [] for simulator in chosen}
    for simulator in chosen * options.repeats:
        turns[simulator].append(measure(simulator, task, folder, options))
    seconds = {simulator: np.array([turn.round_seconds for turn in own]) for simulator, own in turns.items()}
    for simulator, own in turns.items():
        ratios = seconds[chosen[0]] / seconds[simulator]  # turn by turn, since a machine's speed drifts
        capture = ", ".join(f"{turn.capture_seconds:.0f}" for turn in own if turn.capture_seconds)
        cells = [name, simulator, with_spread(seconds[simulator], 3), with_spread(ratios, 2) * (simulator != chosen[0])]
        cells += [capture, f"{max(turn.peak_memory for turn in own):.2f}", f"{100 * own[-1].accuracy:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def with_spread(values: np.ndarray, digits: int) -> str:
    spread = f" ({values.min():.{digits}f} to {values.max():.{digits}f})" * (len(values) > 1)
    return f"{np.median(values):.{digits}f}{spread}"


if __name__ == "__main__":
    main()
