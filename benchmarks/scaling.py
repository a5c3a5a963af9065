"""Peak memory and time as the number of clients grows, for SCAFFOLD, which keeps a model's worth of state a client."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from memory import run_measured

COMMON = "--preset laptop --dataset cifar10 --method scaffold --partition iid --local-steps 1 --batch-size 5 --lr 0.001"
QUIET = "--eval-every 100000 --test-samples 100 --wandb disabled --no-landscape"
CASES = [
    *(("resnet18.a1_in1k", clients, 10, 20) for clients in (100, 1000)),
    *(("lenet5", clients, clients // 10, 10) for clients in (100, 1000, 10_000)),
    ("lenet5", 100, 10, 200),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    data = parser.parse_args().data
    print("| Model | Clients | Cohort | Rounds | Peak memory (GB) | Milliseconds a visit |\n" + "|---" * 6 + "|")
    for model, clients, cohort, rounds in CASES:
        with tempfile.TemporaryDirectory() as out:
            flags = (
                f"{COMMON} {QUIET} --model {model} --clients {clients} --clients-per-round {cohort} --rounds {rounds}"
            )
            command = [sys.executable, "-m", "fl_lightning", "train", *flags.split(), "--out", out]
            peak = run_measured([*command, *(["--data", data] if data else [])], interval=0.1)
            seconds = json.loads(Path(out, "summary.json").read_text())["seconds"]
        visit = 1000 * (seconds["rounds"] - seconds["evaluation"]) / (rounds * cohort)
        print(f"| {model} | {clients:,} | {cohort:,} | {rounds} | {peak:.2f} | {visit:.1f} |", flush=True)


if __name__ == "__main__":
    main()
