"""Kill rank 0 or a worker at seeded moments, resume, and check the outcome: python tests/kill_trials.py [TRIALS]"""

import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from fl_common import files
from fl_lightning.methods import FedAvgM, FedEGG, Scaffold
from fl_lightning.run import folder as run_folder
from support import Net, blobs, federation, fit, rows, summary

ROUNDS = 40
PATIENCE_SECONDS = 30


def run(out, devices):
    methods = [Scaffold(), FedAvgM(0.5), FedEGG(blobs(30, 9), tau=0.5)]
    options = {"rounds": ROUNDS, "clients_per_round": 3, "devices": devices, "strategy": "ddp_fork", "resume": True}
    fit(Net(norm=True, dropout=0.2), federation((20, 33, 7, 40, 12)), blobs(50), methods=methods, out=out, **options)


def die_while_saving(count):
    """From now on, the process is killed halfway through writing its `count`-th checkpoint."""
    write, saves = files.save_file, []

    def interrupted(tensors, path, metadata):
        write(tensors, path, metadata)
        saves.extend([path] * ("state" in path.name))
        if len(saves) == count:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    files.save_file, run_folder.SAVING_SHARE = interrupted, 1e9


def alive(processes):
    found = []
    for process in processes:
        try:
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            continue
    return found


def wait_until(condition, failure):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, failure
        time.sleep(0.002)


def logged(out):
    path = Path(out, "metrics.csv")
    return path.read_text().count("\n") - 1 if path.exists() else -1


def trial(seed, folder):
    rng, out, victim = random.Random(seed), folder / str(seed), ("rank 0", "a worker", "a save")[seed % 3]
    devices, moment = rng.choice((2, 3)), rng.randrange(ROUNDS - 15)
    if not (pid := os.fork()):
        status = 1
        try:
            if victim == "a save":
                die_while_saving(moment + 1)
            run(out, devices)
            status = 0
        finally:
            os._exit(status)
    leader = psutil.Process(pid)
    wait_until(lambda: len(leader.children()) == devices - 1, "the workers did not start")
    workers = leader.children()
    if victim != "a save":
        wait_until(lambda: logged(out) >= moment, "the run hangs")
        time.sleep(rng.random() / 100)
        (leader if victim == "rank 0" else rng.choice(workers)).kill()
    wait_until(lambda: not alive([leader, *workers]), f"a process outlived the kill of {victim}")
    assert os.waitpid(pid, 0)[1] != 0, "a killed run ended with status 0"
    run(out, rng.choice((1, 2, 3)))
    assert summary(out)["weights_sha256"] == summary(folder / "whole")["weights_sha256"], "the weights differ"
    assert rows(out, timed=False) == rows(folder / "whole", timed=False), "the rows differ"
    assert not list(out.rglob("*.partial"))
    print(f"trial {seed}: killed {victim} of {devices} near round {moment}; resumed to the same bits", flush=True)
    return victim


def run_trials(count, folder):
    run(folder / "whole", 1)
    return [trial(seed, folder) for seed in range(count)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        run_trials(int(sys.argv[1]) if sys.argv[1:] else 50, Path(folder))
