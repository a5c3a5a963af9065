"""Jobs that only one method in a stack can do, and the order in which methods run."""

CORRECTS_DRIFT = "keeps a correction for client drift, so the drift would be corrected twice"
RESCALES_UPDATES = "rescales the clients' updates, so the other's correction would be wrong"
SERVER_OPTIMISER = "is a server optimiser, and the update can pass through only one"
GENERATES_FEATURES = "trains a feature generator, and the two would pull the head in different ways"
FITS_LAST_HEAD = "fits the head that the run ends with"
KEEPS_HEAD = "keeps the head local, and they would train it differently"
MIXES_MODELS = "mixes the clients' earlier models into the mean"
POOLS_DATA = "pools the clients' data"
PROMISES_PRIVACY = (
    "protects something else (a client or a sample), and neither guarantee covers what the other releases"
)

FIRST, MIXING, OPTIMISING, DISTILLING, GUIDING, LAST = -10, 10, 20, 30, 40, 100
# An upload passes the highest first: a fault acts on the update, which is then compressed, and clipped last of all.
PRIVACY, COMPRESSING, FAULTS = -100, -50, -40
MASKING = 200  # it checks the plan as all the others have arranged it
OWN_MODEL, BEFORE_CLIENT_RULES, CALIBRATING = -7, -5, -3
