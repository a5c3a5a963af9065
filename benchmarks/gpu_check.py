"""All that can be checked on this machine's GPUs in ten minutes and without a download, as one report."""

import argparse
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
SHOWN_LINES = 40
# The paper presets' network and input size, on data that needs no download.
BRIEFLY = (
    "--preset paper --dataset digits --train-fraction 0.3 --clients 8 --clients-per-round 4 --alpha 0.5 --rounds 2 "
    "--local-steps 2 --test-samples 64 --no-pretrained --guide-data fonts --wandb disabled"
)
PAPER_RECIPES = ("afl_cifar100", "fedcl_mnist", "fedegg_cifar10", "fedegg_cifar100")
Step = tuple[str, list[str], float]  # a title, Python's arguments, and a limit in seconds


@dataclass
class Outcome:
    title: str
    command: list[str]
    verdict: str
    seconds: float
    output: str


def run(step: Step) -> Outcome:
    title, arguments, limit = step
    print(f"{title} ...", flush=True)
    began, variables = time.monotonic(), os.environ | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen([sys.executable, *arguments], cwd=ROOT, env=variables, stdout=output, stderr=output)
        try:
            verdict = "FAILED" if process.wait(limit) else "passed"
        except psutil.TimeoutExpired:
            verdict = f"FAILED: no end within {limit:.0f} s"
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.Error):
                    member.kill()
        output.seek(0)
        return Outcome(title, ["python", *arguments], verdict, time.monotonic() - began, output.read())


def checks(accelerator: str, folder: str) -> list[Step]:
    """The limits add up to more than the steps are expected to take."""
    found = [("CUDA tests", ["-m", "pytest", "-q", "tests/executors/test_gpu.py"], 300.0)]
    small = ["--image-size", "32", "--no-landscape"] if accelerator == "cpu" else []
    for name in PAPER_RECIPES:
        flags = [*BRIEFLY.split(), *small, "--accelerator", accelerator, "--out", f"{folder}/{name}"]
        if name.startswith("fedegg"):
            flags += ["--fedegg.iota", "9"]  # so that it guides
        if accelerator == "gpu" and name == "fedegg_cifar100":
            flags += ["--compile"]
        found.append((f"Recipe {name}", [f"recipes/{name}.py", *flags], 120.0))
    return found


def benchmark(accelerator: str) -> Step:
    command = f"benchmarks/run.py --synthetic --no-install --accelerator {accelerator} --repeats 1 --rounds 5"
    choice = ["--workloads", "lenet", "resnet", "--simulators", "pfl", "compiled", "eager"]
    return "Benchmark", [*command.split(), *choice], 300.0


def run_all(accelerator: str, jobs: int) -> Iterator[Outcome]:
    doctor = run(("Doctor", ["-m", "fl_lightning", "doctor", "--accelerator", accelerator], 90.0))
    yield doctor
    if "FAILED driver" in doctor.output or "FAILED GPU" in doctor.output:
        return  # nothing else can run
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(run, checks(accelerator, folder))
    yield run(benchmark(accelerator))  # alone, since it is timed


def report(outcomes: list[Outcome], accelerator: str) -> str:
    lines = ["# GPU check" if accelerator == "gpu" else "# A rehearsal of the GPU check, on the CPU", ""]
    lines += ["| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {outcome.title} | {outcome.verdict} | {outcome.seconds:.0f} |" for outcome in outcomes]
    for outcome in outcomes:
        shown = outcome.output.splitlines()[-SHOWN_LINES * (1 if outcome.verdict == "passed" else 5) :]
        lines += ["", f"## {outcome.title}", "", "````text", f"$ {shlex.join(outcome.command)}", *shown, "````"]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--accelerator", choices=("gpu", "cpu"), default="gpu", help="cpu rehearses the check")
    parser.add_argument("--jobs", type=int, default=1, help="checks to run side by side, where memory allows")
    options = parser.parse_args()
    outcomes: list[Outcome] = []
    for outcome in run_all(options.accelerator, options.jobs):
        if outcome.verdict == "passed" and outcome.title == "CUDA tests" and " passed" not in outcome.output:
            outcome.verdict = "skipped" if options.accelerator == "cpu" else "FAILED: all were skipped"
        outcomes.append(outcome)
        options.out.write_text(report(outcomes, options.accelerator), encoding="utf-8")
    failed = [outcome.title for outcome in outcomes if outcome.verdict.startswith("FAILED")]
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'Nothing failed'}. The report is {options.out}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
