"""Starting under other programs' variables, and stopping. Most ranks here are forks, which cost no imports."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from fl_lightning.executors.local.hardware import Hardware
from fl_lightning.methods import Method, Scaffold
from kill_trials import alive, wait_until
from support import ROOT, Net, fit, in_a_fork, summary

STOP_SECONDS = 10


class SlowRound(Method):
    """While the file `slow` exists, local training in round 3 does not end. Each process says when it is there."""

    def prepare(self, client):
        if client.round == 3 and Path("slow").exists():
            Path(f"training-{os.getpid()}").touch()
            time.sleep(600)


def run(out="run", **options):
    fit(Net(norm=True, dropout=0.2), methods=[Scaffold(), SlowRound()], rounds=4, out=out, resume=True, **options)


def assert_the_bits_of_one_process():
    run("whole")
    assert summary("run")["weights_sha256"] == summary("whole")["weights_sha256"]


def imitate_nccl():
    """gloo under NCCL's name, so that Lightning registers its exit handler. One rank cannot destroy the group alone."""
    join, destroy, aborted = dist.init_process_group, dist.destroy_process_group, []

    def destroy_together(group=None):
        if group is None and not aborted:
            time.sleep(600)
        destroy(group)

    Hardware.backend = "nccl"
    dist.init_process_group = lambda _, **options: join("gloo", **options)
    dist.ProcessGroup.abort = lambda group: aborted.append(True)
    dist.destroy_process_group = destroy_together


@pytest.fixture
def ranks():
    """Runs a function in a process for each set of variables, and kills whatever is left of them."""
    started = []

    def start(function, environments):
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_network_port()}

        def work(variables):
            os.environ.update({name: str(value) for name, value in (address | variables).items()})
            function()

        for variables in environments:
            started.append(multiprocessing.get_context("fork").Process(target=work, args=(variables,)))
            started[-1].start()
        return started

    yield start
    for process in started:
        process.kill()
        process.join()


def statuses(processes, seconds=30):
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    return [process.exitcode for process in processes]


def batch_job(tasks, nodes=1):
    """What the script of `sbatch --ntasks` sees."""
    own = {"NTASKS": tasks, "NNODES": nodes, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_NAME": "fl"}
    return {f"SLURM_{name}": value for name, value in own.items()}


def srun(tasks, nodes=1, spread=None):
    """What each task of `srun --ntasks` sees, if they are dealt out to the nodes in turn."""
    step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_TASKS_PER_NODE": spread or f"{tasks // nodes}(x{nodes})"}
    places = [{"SLURM_PROCID": n, "SLURM_NODEID": n % nodes, "SLURM_LOCALID": n // nodes} for n in range(tasks)]
    return [batch_job(tasks, nodes) | step | place for place in places]


def wait_for_training(count):
    wait_until(lambda: len(list(Path().glob("training-*"))) == count, "local training did not begin")
    return [psutil.Process(int(path.name.partition("-")[2])) for path in Path().glob("training-*")]


def assert_it_resumes():
    Path("slow").unlink()
    run()
    assert_the_bits_of_one_process()


@pytest.mark.parametrize(("environments", "expected"), [([{}], [143]), (srun(3), [143, 1, 1])], ids=["forks", "srun"])
def test_sigterm_in_local_training_ends_every_rank(ranks, capfd, environments, expected):
    Path("slow").touch()
    started = ranks(lambda: imitate_nccl() or run(devices=3), environments)
    training = wait_for_training(3)
    started[0].terminate()
    assert statuses(started, STOP_SECONDS) == expected
    assert not alive(training) and "Traceback" not in capfd.readouterr().err
    assert_it_resumes()


SCRIPT = """
from fl_lightning import UserError
from test_launchers import imitate_nccl, pytest, run, sys

imitate_nccl()
try:
    run(devices=2, strategy="ddp")
except KeyboardInterrupt:
    with pytest.raises(UserError, match="Run the script again"):
        run(devices=2, strategy="ddp")
    sys.exit(130)
"""


def test_ctrl_c_in_local_training_ends_a_rerun_script():
    Path("slow").touch()
    Path("script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(Path(__file__).parent)])}
    script = psutil.Popen([sys.executable, "script.py"], env=variables, start_new_session=True)
    try:
        while not list(Path().glob("run/metrics.csv")):  # the imports can take long on a busy machine
            assert script.poll() is None
            time.sleep(0.1)
        training = wait_for_training(2)
        os.killpg(script.pid, signal.SIGINT)
        assert script.wait(STOP_SECONDS) == 130 and not alive(training)
    finally:
        if alive([script]):
            os.killpg(script.pid, signal.SIGKILL)
    assert_it_resumes()


def test_a_busy_worker_on_another_node_does_not_outlive_rank_0(ranks, capfd):
    Path("slow").touch()
    started = ranks(lambda: run(num_nodes=2), srun(2, nodes=2))
    wait_for_training(2)
    started[0].kill()
    assert statuses(started, STOP_SECONDS) == [-signal.SIGKILL, 1] and "rank 0 has died" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("environments", "options"),
    [
        ([batch_job(4) | {"SLURM_NTASKS_PER_NODE": 4}], {"devices": 2}),
        (srun(2), {"devices": "auto"}),
        (srun(4, nodes=2), {"devices": 2, "num_nodes": 2}),
        ([{"RANK": rank, "WORLD_SIZE": 2} for rank in (0, 1)], {"num_nodes": 2}),
    ],
    ids=["sbatch without srun", "--ntasks", "--ntasks dealt out in turn", "two Kubeflow pods"],
)
def test_a_launch_gives_the_bits_of_one_process(ranks, environments, options):
    assert statuses(ranks(lambda: run(**options), environments)) == [0] * len(environments)
    assert_the_bits_of_one_process()


@pytest.mark.parametrize(
    ("variables", "flags", "cure"),
    [
        (srun(4)[0] | {"SLURM_GPUS_PER_TASK": 1}, "", "--gpus-per-node=4, without --gpus-per-task"),
        (srun(4, nodes=2)[0], "", "--devices 2 --num-nodes 2"),
        (srun(4, nodes=2, spread="3,1")[0], "--num-nodes 2", "--ntasks-per-node"),
        (batch_job(2, nodes=2), "--num-nodes 2 --devices 1", "Start it with torchrun or srun"),
        ({"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": "x"}, "--devices 2", "--devices 1"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_before_the_data_is_looked_for(refused, variables, flags, cure):
    def with_one_gpu():
        os.environ.update({name: str(value) for name, value in variables.items()})
        torch.cuda.device_count = lambda: 1
        return refused("train", "--dataset", "imagenet", *flags.split())

    assert cure in in_a_fork(with_one_gpu)
