"""`fl_lightning.authoring` holds all that a method may import from the trainer's internals.

Attributes:
    CLASSIFIER: For `needs`: logits that are the output of one Linear layer (the head).
    PLAIN_HEAD: For `needs`: a head without weight normalisation, pruning or tied weights, which
        the module's evaluation steps run. A method that writes the head needs this.
    FEATURES: For `needs`: a Linear layer whose input (the features) can be read.
    OWN_FEATURES: For `needs`: features without mixup, so the step must mix only `if self.training`, or `forward` must
        take the inputs of (input, label) batches.
    LONE_FEATURES: For `needs`: features that in eval mode depend on no other sample in any way.
    COPY: For `needs`: a module that `deepcopy` can copy, so one without a lock or a closure over its layers.
    ADAPTERS: For `needs`: layers with PEFT's LoRA adapters.
    ONE_OPTIMISER: For `needs`: exactly one optimiser.
    AUTOMATIC_OPTIMISATION: For `needs`: automatic optimisation, without Opacus.
    SHARED_WEIGHTS: For `needs`: some weights that are not local to the clients.
    SHARED_HEAD: For `needs`: a head that is not local to the clients.
    GLOBAL_MODEL: For `needs`: a global model, with no local tensors.
    GRAM_MAX_ROWS: The most rows, over all clients, whose `Gram` can be summed exactly.
    LEAST_COHORT: The fewest clients whose sum secure aggregation reveals.
    SCORES: `plan.publication.allows("fact", SCORES)` says whether scores on the clients' data may be published.
"""

from fl_common.errors import UserError, check_choice, check_count, check_range, suggestion
from fl_common.isolation import derive_seed
from fl_common.probe import Probe
from fl_common.steps import labels_of
from fl_lightning.core.client import Client
from fl_lightning.core.masked import LEAST_COHORT
from fl_lightning.core.messages import GRAM_MAX_ROWS, Change, Gram, Message, Reply, Upload
from fl_lightning.core.method import (
    ADAPTERS,
    AUTOMATIC_OPTIMISATION,
    CLASSIFIER,
    COPY,
    FEATURES,
    GLOBAL_MODEL,
    LONE_FEATURES,
    ONE_OPTIMISER,
    OWN_FEATURES,
    PLAIN_HEAD,
    SHARED_HEAD,
    SHARED_WEIGHTS,
    Display,
    Method,
    uses,
)
from fl_lightning.core.plan import Plan
from fl_lightning.core.privacy_rules import refuse_memory
from fl_lightning.core.progress import Step
from fl_lightning.core.publication import SCORES, Publication
from fl_lightning.core.secret import Secret
from fl_lightning.core.server import Server
from fl_lightning.data.client_data import Clients
from fl_lightning.data.shard import Shard

__all__ = [
    "ADAPTERS",
    "AUTOMATIC_OPTIMISATION",
    "CLASSIFIER",
    "COPY",
    "FEATURES",
    "GLOBAL_MODEL",
    "GRAM_MAX_ROWS",
    "LEAST_COHORT",
    "LONE_FEATURES",
    "ONE_OPTIMISER",
    "OWN_FEATURES",
    "PLAIN_HEAD",
    "SCORES",
    "SHARED_HEAD",
    "SHARED_WEIGHTS",
    "Change",
    "Client",
    "Clients",
    "Display",
    "Gram",
    "Message",
    "Method",
    "Plan",
    "Probe",
    "Publication",
    "Reply",
    "Secret",
    "Server",
    "Shard",
    "Step",
    "Upload",
    "UserError",
    "check_choice",
    "check_count",
    "check_range",
    "derive_seed",
    "labels_of",
    "refuse_memory",
    "suggestion",
    "uses",
]
