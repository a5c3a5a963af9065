"""The built-in methods, with settings that suit a run of a few rounds."""

from functools import partial

from fl_lightning import testing
from fl_lightning.methods import built_in

# Fewer server steps, for speed alone.
QUICK = {
    "fedftg": {"iterations": 1},
    "fedcl": {"generator_steps": 5, "phase_rounds": 3},
    "fedrep": {"head_epochs": 1},
}
# Settings that learn within the checks' few rounds, where the defaults give up more than that allows.
NEEDED = {
    "dp": {"noise_multiplier": 0.005, "key": 7},
    "faults": {"kind": "ipm"},
    "fedbuff": {"buffer": 3},
    "krum": {"keep": None},
    "qfedavg": {"q": 0.1},
    "topk": {"fraction": 0.1},
}


def maker(name):
    return partial(
        built_in()[name], *([testing.guiding_data()] if name == "fedegg" else []), **(QUICK | NEEDED).get(name, {})
    )
