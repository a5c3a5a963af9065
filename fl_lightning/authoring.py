"""All of the engine that a method may import. The built-in methods import nothing else of it."""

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
