"""Small models and data, and ways to run them."""

import csv
import faulthandler
import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from fl_lightning import FederatedTrainer, cli

ROOT = Path(__file__).resolve().parents[1]
# Those that take the flags of `fl-lightning train`.
IMAGE_RECIPES = [path for path in sorted((ROOT / "recipes").glob("*.py")) if "LAPTOP" in path.read_text()]
DIGITS = "--dataset digits --model mlp --image-size 8 --clients 6 --clients-per-round 3 --alpha 0.5 --lr 0.1 --rounds 3"
QUIET = "--preset laptop --accelerator cpu --devices 1 --wandb disabled --no-landscape"


class Net(LightningModule):
    def __init__(self, lr=0.1, momentum=0.0, norm=False, dropout=0.0, seed=0):
        super().__init__()
        self.lr, self.momentum = lr, momentum
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.body = nn.Sequential(
                nn.Linear(6, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh(), nn.Dropout(dropout)
            )
            self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=self.momentum)


def blobs(count, seed=0, classes=(0, 1, 2), dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.tensor(classes)[torch.randint(len(classes), (count,), generator=generator)]
    return TensorDataset((torch.randn(count, 6, generator=generator) + 2 * torch.eye(6)[labels]).to(dtype), labels)


def federation(sizes=(20, 33, 7, 40), **options):
    return [blobs(size, seed=index + 1, **options) for index, size in enumerate(sizes)]


def fit(module, clients=None, test=None, val=None, *, resume=False, allow_changes=False, **options):
    defaults = {"rounds": 3, "batch_size": 8, "devices": 1, "accelerator": "cpu", "enable_progress_bar": False}
    trainer = FederatedTrainer(**defaults | options)
    trainer.fit(
        module, federation() if clients is None else clients, test, val, resume=resume, allow_changes=allow_changes
    )
    return trainer


def flat(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def weights_after(module=None, clients=None, **options):
    module = module or Net()
    fit(module, clients, **options)
    return flat(module)


def train(*flags, base=DIGITS):
    cli.main(["train", *base.split(), *QUIET.split(), *map(str, flags)])


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def rows(folder, *, timed=True):
    with Path(folder, "metrics.csv").open() as file:
        return [{k: v for k, v in row.items() if timed or not k.startswith("time/")} for row in csv.DictReader(file)]


def everything_in(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def python(*arguments, check=True, **options):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def in_a_fork(function, seconds=100):
    """For what changes the process for good. It costs no imports."""
    receiving, sending = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            faulthandler.register(signal.SIGUSR1, file=2)
            sending.send((function(), None))
        except BaseException:
            sending.send((None, traceback.format_exc()))
        finally:
            os._exit(0)
    sending.close()
    try:
        if not receiving.poll(seconds):
            os.kill(child, signal.SIGUSR1)
            time.sleep(1)
            raise AssertionError("The process hangs. Its stack is in the captured stderr.")
        result, failure = receiving.recv()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    assert failure is None, failure
    return result


def run_notebook(name, **parameters):
    """In IPython without a kernel, which spares the imports. Returns what it printed."""

    def run():
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}), ipython_dir=".")
        with redirect_stdout(io.StringIO()) as printed:
            for cell in json.loads((ROOT / f"notebooks/{name}.ipynb").read_text())["cells"]:
                if cell["cell_type"] == "code":
                    assert shell.run_cell("".join(cell["source"])).success, printed.getvalue()
                if "parameters" in cell["metadata"].get("tags", ()):
                    shell.user_ns |= parameters
        return printed.getvalue()

    return in_a_fork(run)


def picture(path, colour, size=(8, 8)):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((size[1], size[0], 3), colour, np.uint8)).save(path)
    return path


def class_folders(root, names=("cat", "dog"), count=4):
    for label, name in enumerate(names):
        for index in range(count):
            picture(Path(root, name, f"{index}.png"), ((100 * label) % 256, 10 * index, 50))


def wandb_records(folder):
    """What the real client wrote for an offline run."""
    (file,) = Path(folder).rglob("*.wandb")
    return [json.loads(line) for line in python("-m", "wandb", "leet", "inspect", "--json", file).stdout.splitlines()]


def wandb_history(records):
    return [record["history"]["item"] for record in records if record["type"] == "history"]


@contextmanager
def serving(answer):
    """A loopback server. `answer(path, body)` returns a status and bytes or JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = answer(self.path, json.loads(body) if body.startswith(b"{") else None)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in (
                ("Content-Type", "application/json"),
                ("Content-Length", len(content)),
                ("retry-after-ms", 1),
            ):
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


def break_the_gpu(monkeypatch, message):
    def fail(*_, **__):
        raise RuntimeError(message)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for owner, name in ((torch.cuda, "set_device"), (torch.cuda, "_lazy_init"), (torch.accelerator, "current_stream")):
        monkeypatch.setattr(owner, name, fail)
