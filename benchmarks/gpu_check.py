"""All that can be checked on this machine's GPUs in ten minutes and without a download, as one report."""

import argparse
import os
import shlex
import sys
import tempfile
import time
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


@dataclass
class Outcome:
    title: str
    command: list[str]
    verdict: str
    seconds: float
    output: str


def run(title: str, arguments: list[str], limit: float) -> Outcome:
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


def steps(accelerator: str, folder: str) -> list[tuple[str, list[str], float]]:
    """Each with its limit in seconds. The limits add up to more than the steps are expected to take."""
    found = [
        ("Doctor", ["-m", "fl_lightning", "doctor", "--accelerator", accelerator], 90.0),
        ("CUDA tests", ["-m", "pytest", "-q", "tests/executors/test_gpu.py"], 300.0),
    ]
    small = ["--image-size", "32", "--no-landscape"] * (accelerator == "cpu")
    for recipe in sorted(ROOT.glob("recipes/*.py")):
        if "class_path" in recipe.read_text(encoding="utf-8"):
            continue  # it brings its own module, and needs a download
        flags = [*BRIEFLY.split(), *small, "--accelerator", accelerator, "--out", f"{folder}/{recipe.stem}"]
        flags += ["--fedegg.iota", "9"] * recipe.stem.startswith("fedegg")  # so that it guides
        flags += ["--compile"] * (accelerator == "gpu" and recipe.stem == "fedegg_cifar100")
        found.append((f"Recipe {recipe.stem}", [f"recipes/{recipe.name}", *flags], 120.0))
    benchmark = f"benchmarks/run.py --synthetic --no-install --accelerator {accelerator} --repeats 1 --rounds 5"
    choice = ["--workloads", "lenet", "resnet", "--simulators", "compiled", "eager", "pfl", "loop"]
    return [*found, ("Benchmark", [*benchmark.split(), *choice], 300.0)]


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
    options = parser.parse_args()
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory() as folder:
        for step in steps(options.accelerator, folder):
            outcomes.append(outcome := run(*step))
            if outcome.verdict == "passed" and outcome.title == "CUDA tests" and " passed" not in outcome.output:
                outcome.verdict = "skipped" if options.accelerator == "cpu" else "FAILED: all were skipped"
            options.out.write_text(report(outcomes, options.accelerator), encoding="utf-8")
            if "FAILED driver" in outcome.output or "FAILED GPU" in outcome.output:
                break  # nothing else can run
    failed = [outcome.title for outcome in outcomes if outcome.verdict.startswith("FAILED")]
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'Nothing failed'}. The report is {options.out}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
