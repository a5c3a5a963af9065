"""Each method is a class in `fl_lightning.methods`, and its name in lower case is a value of `--method`.

The default arguments run, but are not tuned for your task, so tune each method's learning rate. A client's update is
its trained weights minus the global weights that it received. "Extra traffic" is what one client exchanges in a round
besides the model. "Differences" are from the paper or its authors' code.

To stack methods, pass several in `methods=[...]`, or join their names with `+`. The order of the list does not matter.
AFL sets the head before round 1, and each round then goes through these steps:

- Clients train, with the methods' loss terms and gradient corrections. Corrections apply after gradient clipping, and
  skip a parameter that got no gradient.
- Each update is falsified by Faults, compressed, and clipped by DP, in that order.
- A robust rule or the mean aggregates the updates, and DP adds its noise.
- FedCL's frozen models join the mean, and a server optimiser takes its step.
- FedFTG distils, FedEGG guides, and Refit comes last.

Corrections and server optimisers act on trainable parameters only. BatchNorm's statistics get a weighted mean.

A module that lacks what a method needs is refused before training. The lists of methods that cannot be stacked hold for
the default arguments. A stack is also refused if one method keeps local what another needs to be shared.
"""

from fl_lightning.authoring import Change, Client, Message, Method, Reply, Server, Step, Upload
from fl_lightning.methods.afl import AFL
from fl_lightning.methods.centralised import Centralised
from fl_lightning.methods.compression.qsgd import QSGD
from fl_lightning.methods.compression.topk import TopK
from fl_lightning.methods.diloco import DiLoCo
from fl_lightning.methods.fedadam import FedAdam
from fl_lightning.methods.fedasync import FedAsync
from fl_lightning.methods.fedavg import FedAvg
from fl_lightning.methods.fedavgm import FedAvgM
from fl_lightning.methods.fedbuff import FedBuff
from fl_lightning.methods.fedcl import FedCL
from fl_lightning.methods.feddc import FedDC
from fl_lightning.methods.feddisco import FedDisco
from fl_lightning.methods.feddistill import FedDistill
from fl_lightning.methods.feddyn import FedDyn
from fl_lightning.methods.fedegg import FedEGG
from fl_lightning.methods.fedexlora import FedExLoRA
from fl_lightning.methods.fedftg import FedFTG
from fl_lightning.methods.fedgen import FedGen
from fl_lightning.methods.fedlc import FedLC
from fl_lightning.methods.fednova import FedNova
from fl_lightning.methods.fedntd import FedNTD
from fl_lightning.methods.fedprox import FedProx
from fl_lightning.methods.fedsam import FedSAM
from fl_lightning.methods.fedyogi import FedYogi
from fl_lightning.methods.moon import MOON
from fl_lightning.methods.personal.ditto import Ditto
from fl_lightning.methods.personal.fedbn import FedBN
from fl_lightning.methods.personal.fedper import FedPer
from fl_lightning.methods.personal.fedrep import FedRep
from fl_lightning.methods.personal.finetune import FineTune
from fl_lightning.methods.personal.localonly import LocalOnly
from fl_lightning.methods.powerofchoice import PowerOfChoice
from fl_lightning.methods.privacy.dp import DP
from fl_lightning.methods.privacy.secure_aggregation import SecureAggregation
from fl_lightning.methods.qfedavg import QFedAvg
from fl_lightning.methods.refit import Refit
from fl_lightning.methods.robust.faults import Faults
from fl_lightning.methods.robust.geometric_median import GeometricMedian
from fl_lightning.methods.robust.krum import Krum
from fl_lightning.methods.robust.median import Median
from fl_lightning.methods.robust.nnm import NNM
from fl_lightning.methods.robust.trimmed_mean import TrimmedMean
from fl_lightning.methods.scaffold import Scaffold

__all__ = [
    "AFL", "DP", "MOON", "NNM", "QSGD", "Centralised", "Change", "Client", "DiLoCo", "Ditto", "Faults", "FedAdam",
    "FedAsync", "FedAvg", "FedAvgM", "FedBN", "FedBuff", "FedCL", "FedDC", "FedDisco", "FedDistill", "FedDyn", "FedEGG",
    "FedExLoRA", "FedFTG", "FedGen", "FedLC", "FedNTD", "FedNova", "FedPer", "FedProx", "FedRep", "FedSAM", "FedYogi",
    "FineTune", "GeometricMedian", "Krum", "LocalOnly", "Median", "Message", "Method", "PowerOfChoice", "QFedAvg",
    "Refit", "Reply", "Scaffold", "SecureAggregation", "Server", "Step", "TopK", "TrimmedMean", "Upload",
    "built_in",
]  # fmt: skip


def built_in() -> dict[str, type[Method]]:
    """Return every built-in method's class, by its name on the command line."""
    exported = (globals()[name] for name in __all__)
    found = [kind for kind in exported if isinstance(kind, type) and issubclass(kind, Method) and kind is not Method]
    return {kind.name: kind for kind in sorted(found, key=lambda kind: kind.name)}
