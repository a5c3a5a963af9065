"""What docs/reference/architecture.md says of the code, beyond the layers that `make lint` checks."""

import re

from fl_lightning.core.method import PLAIN_AVERAGING
from fl_lightning.methods import built_in
from support import ROOT

ALSO_PLAIN_WORDS = {PLAIN_AVERAGING, "median", "faults", "dp"}


def test_the_engine_and_the_report_name_no_method():
    pattern = re.compile(rf"\b({'|'.join(built_in().keys() - ALSO_PLAIN_WORDS)})\b", re.IGNORECASE)
    packages = [ROOT / "fl_lightning" / name for name in ("core", "server", "site", "executors", "run", "report")]
    files = [file for package in (*packages, ROOT / "fl_common") for file in package.rglob("*.py")]
    assert [file.name for file in files if pattern.search(file.read_text(encoding="utf-8"))] == ["migration.py"]
