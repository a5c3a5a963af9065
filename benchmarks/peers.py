"""The other simulators, in an environment of their own on top of this one's torch: `python benchmarks/peers.py pfl`."""

import site
import subprocess
import sys
import venv
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / ".peers"
PEERS = {"pfl": ("pfl", "pfl==0.6.0"), "flower": ("flwr", "flwr[simulation]==1.42.0")}  # its package, what to install


def python_for(simulators: Sequence[str], *, install: bool = True) -> Path:
    wanted = [PEERS[simulator] for simulator in simulators if simulator in PEERS]
    if all(find_spec(package) for package, _ in wanted):
        return Path(sys.executable)
    python = FOLDER / "bin" / "python"
    if all(any(FOLDER.glob(f"lib/*/site-packages/{package}")) for package, _ in wanted):
        return python
    if not install:
        names = " ".join(simulator for simulator in simulators if simulator in PEERS)
        raise SystemExit(f"A simulator is not installed. Run: python benchmarks/peers.py {names}")
    if not python.exists():
        venv.create(FOLDER, with_pip=True)
    next(FOLDER.glob("lib/*/site-packages")).joinpath("project.pth").write_text(site.getsitepackages()[0])
    subprocess.run([python, "-m", "pip", "install", "-qq", *(requirement for _, requirement in wanted)], check=True)
    return python


if __name__ == "__main__":
    python_for(sys.argv[1:] or list(PEERS))
