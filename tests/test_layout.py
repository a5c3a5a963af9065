"""Rules for the code's structure and dependencies, beyond the layers that `make lint` checks."""

import re
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fl_lightning.core.method import PLAIN_AVERAGING
from fl_lightning.methods import built_in
from support import ROOT

ALSO_PLAIN_WORDS = {PLAIN_AVERAGING, "median", "faults", "dp"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
DISTRIBUTIONS = {
    "bs4": "beautifulsoup4", "mpl_toolkits": "matplotlib", "PIL": "pillow", "sklearn": "scikit-learn", "yaml": "pyyaml",
}  # fmt: skip
PEERS = {"flwr", "pfl"}  # benchmarks/peers.py installs them into a separate environment
# Tools that are run, and packages that the tests need without importing them.
NOT_IMPORTED = {"docstring-parser", "import-linter", "ipykernel", "mypy", "pytest-xdist", "ruff", "setuptools"}


def test_the_engine_and_the_report_name_no_method():
    names = built_in().keys() - ALSO_PLAIN_WORDS - {"secureaggregation"}  # the engine itself masks the uploads
    pattern = re.compile(rf"\b({'|'.join(names)})\b", re.IGNORECASE)
    packages = [ROOT / "fl_lightning" / name for name in ("core", "server", "site", "executors", "run", "report")]
    files = [file for package in (*packages, ROOT / "fl_common") for file in package.rglob("*.py")]
    assert [file.name for file in files if pattern.search(file.read_text(encoding="utf-8"))] == ["migration.py"]


def declared(*lists):
    names = {canonicalize_name(Requirement(line).name) for lines in lists for line in lines}
    return {name for name in names if name != PROJECT["name"] and not name.startswith("types-")}


def imported(*folders):
    """The distributions that the folders' files import. The syntax trees of so many files would take seconds."""
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py") if ".peers" not in file.parts]
    statement = re.compile(r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?: +#.*)?$)", re.MULTILINE)
    names = {"".join(found) for file in files for found in statement.findall(file.read_text(encoding="utf-8"))}
    scripts = {file.stem for folder in ("benchmarks", "tests") for file in (ROOT / folder).rglob("*.py")}
    scripts.add("own_settings")  # a test writes it, and a file that imports it
    names -= {*sys.stdlib_module_names, *scripts, "fl_lightning", "fl_common", "fl_callbacks"}
    return {canonicalize_name(DISTRIBUTIONS.get(name, name)) for name in names}


def test_users_install_exactly_what_the_packages_and_recipes_import():
    for_users = declared(PROJECT["dependencies"], *(EXTRAS[name] for name in EXTRAS.keys() - {"dev"}))
    assert imported("fl_lightning", "fl_common", "callbacks/fl_callbacks", "recipes") == for_users


def test_the_dev_extra_adds_exactly_what_the_tests_and_benchmarks_import():
    for_users = declared(PROJECT["dependencies"], *(EXTRAS[name] for name in EXTRAS.keys() - {"dev"}))
    assert imported("tests", "benchmarks") - for_users - PEERS - NOT_IMPORTED == declared(EXTRAS["dev"]) - NOT_IMPORTED
