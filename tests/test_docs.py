"""The docs' snippets and commands, the notebooks, and the package as others install it."""

import importlib
import re
import runpy
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import fl_callbacks
from fl_lightning import cli
from fl_lightning.experiment.resolve import parameters_of
from fl_lightning.methods import Client, Method, Server, built_in
from support import IMAGE_RECIPES, ROOT, python, run_notebook

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGE_OF = {"dp": "privacy", "faults": "robustness"}


def blocks(page, language):
    return re.findall(rf"```{language}(?: title=.*?)?\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.fixture
def tutorial_files(monkeypatch):
    """The files that the manual has its reader save."""
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    shutil.copytree(ROOT / "recipes", "recipes")
    for name, content in re.findall(r'```\w+ title="(.*?)"\n(.*?)```', text, re.S):
        Path(name).write_text(content, encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in ("squeeze", "project"):
        sys.modules.pop(name, None)


def run(snippets, namespace):
    for snippet in snippets:
        exec(snippet, namespace)
    return namespace


# The tutorial's only Python is a file, which its commands import below.
RUNNABLE = [page for page in PAGES if blocks(page, "python") and page.stem != "tutorial"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_python_snippets_run(page):
    """Each page goes on from the README's example, which only the README's own test runs for all its rounds."""
    (example,) = blocks(PAGES[0], "python")
    if page == PAGES[0]:
        assert run([example], {"__name__": "snippet"})["trainer"].summary["test_accuracy"] > 0.7
    else:
        shortened = example.replace("rounds=20", "rounds=1").replace('devices="auto"', "devices=1")
        run([shortened, *blocks(page, "python")], {"__name__": "snippet"})


def test_the_example_method_is_short():
    assert len(blocks(ROOT / "docs/writing-a-method.md", "python")[0].splitlines()) < 30


def test_training_commands_resolve(capsys, monkeypatch, tutorial_files):
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    commands = [match for line in lines if (match := re.search(r"(fl-lightning train|recipes/\w+\.py)(.*)", line))]
    commands = [match for match in commands if "train" in match[1] or ROOT / match[1] in IMAGE_RECIPES]
    for match in commands:
        monkeypatch.setattr(sys, "argv", ["", *shlex.split(match[2], comments=True), "--print-config"])
        if match[1].startswith("recipes"):
            runpy.run_path(str(ROOT / match[1]), run_name="__main__")
        else:
            cli.main(["train", *sys.argv[1:]])
        config = capsys.readouterr().out
        assert config.count("clients_per_round") == 1
        if "--out runs/first" in match[2]:  # the tutorial's next command starts from it
            Path("runs/first").mkdir(parents=True)
            Path("runs/first/config.yaml").write_text(config)
    assert len(commands) > 5


def test_yaml_snippets_are_sweeps_that_resolve(capsys, tutorial_files):
    for snippet in (snippet for page in PAGES for snippet in blocks(page, "yaml")):
        Path("snippet.yaml").write_text(snippet)
        cli.main(["sweep", "snippet.yaml", "--dry-run", *(["--methods", "fedavg"] * ("methods" not in snippet))])
    assert "seed0" in capsys.readouterr().out


def test_the_guides_project_goes_to_a_table(tutorial_files, capsys):
    cli.main(["sweep", "sites.yaml", "--rounds", "2", "--seeds", "0", "--methods", "fedavg", "--wandb", "disabled"])
    cli.main(["compare", "runs/sites"])
    assert "clients/val/val_mae (lower is better)" in capsys.readouterr().out


def test_links_lead_somewhere_and_every_argument_is_documented():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for name, kind in built_in().items():
        own = ROOT / f"docs/{PAGE_OF.get(name, name)}.md"
        card_or_row = rf"\n### \w+\n\n`{name}` [^#]*|\n\| `{name}` .*"
        text = own.read_text(encoding="utf-8") if own.exists() else re.search(card_or_row, manual)[0]
        assert not [argument for argument in parameters_of(kind) if f"`{argument}" not in text], name


def test_the_overviews_and_the_reference_are_complete():
    readme, overview = (page.read_text(encoding="utf-8") for page in (PAGES[0], ROOT / "docs/methods.md"))
    assert not [page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()}" not in readme]
    count = f"{len(built_in().keys() - {'centralised', 'faults'})} built-in methods"
    assert count in readme and count in overview
    assert not [name for name in built_in() if not re.search(rf"\b{name}\b", overview, re.I)]

    reference = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/api").glob("*.md"))
    shown = set(re.findall(r"\w+", reference))
    for package in ("", ".methods", ".data", ".guiding", ".recipe", ".testing"):
        assert not set(importlib.import_module(f"fl_lightning{package}").__all__) - shown
    assert not set(fl_callbacks.__all__) - shown
    for kind in (Method, Client, Server):
        listed = re.search(rf"methods\.{kind.__name__}\n.*?members: \[(.*?)\]", reference, re.S)[1]
        members = {name for name in vars(kind) if name[0] != "_"}
        assert set(re.findall(r"\w+", listed)) == members


def test_a_notebook_runs_in_a_real_kernel(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    notebook = NotebookClient(nbformat.read(ROOT / "notebooks/your_own_module.ipynb", 4), timeout=200).execute()
    assert notebook.cells[-1].outputs


@pytest.mark.parametrize("name", ["callbacks", "three_methods"])  # the recipes' run in test_recipes.py
def test_the_other_notebooks_run(name, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    assert run_notebook(name)


def test_the_wheel_holds_every_file_of_both_packages():
    leftovers = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "runs", "tests", "benchmarks")
    shutil.copytree(ROOT, "source", ignore=leftovers)
    python("-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd="source")
    packed = {name for name in zipfile.ZipFile(next(Path().glob("*.whl"))).namelist() if ".dist-info" not in name}
    roots = [Path("source/fl_lightning"), Path("source/fl_common"), Path("source/callbacks/fl_callbacks")]
    assert packed == {
        str(file.relative_to(root.parent)) for root in roots for file in root.rglob("*") if file.is_file()
    }
