"""The docs' snippets and commands, the notebooks, and the package as others install it."""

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

from fl_lightning import cli
from fl_lightning.methods import built_in
from support import IMAGE_RECIPES, ROOT, python, run_notebook

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FIRST_GUIDE = ROOT / "docs/guides/start.md"


def blocks(page, language):
    return re.findall(rf"```{language}(?: title=.*?)?\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.fixture
def saved_files(monkeypatch):
    """The files that the manual has its reader save. One that it shows twice must be the same."""
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    shutil.copytree(ROOT / "recipes", "recipes")
    for name, content in set(re.findall(r'```\w+ title="(.*?)"\n(.*?)```', text, re.S)):
        assert not Path(name).exists()
        Path(name).write_text(content, encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in ("carry", "project"):
        sys.modules.pop(name, None)


def run(snippets, namespace):
    for snippet in snippets:
        exec(snippet, namespace)
    return namespace


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_python_snippets_run(page):
    """Each page goes on from the first guide's example, which only that guide's own test runs for all its rounds."""
    (example,) = blocks(FIRST_GUIDE, "python")
    if page == FIRST_GUIDE:
        assert run([example], {"__name__": "snippet"})["trainer"].summary["test_accuracy"] > 0.7
    else:
        shortened = example.replace("rounds=20", "rounds=1")
        run([shortened, *blocks(page, "python")], {"__name__": "snippet"})


def test_the_guides_are_a_ten_minute_read():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in FIRST_GUIDE.parent.iterdir()) < 2200


def test_training_commands_resolve(capsys, monkeypatch, saved_files):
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
        if "--out runs/first" in match[2]:  # the guide's next command starts from it
            Path("runs/first").mkdir(parents=True)
            Path("runs/first/config.yaml").write_text(config)
    assert len(commands) > 5


def test_yaml_snippets_are_sweeps_that_resolve(capsys, saved_files):
    for snippet in (snippet for page in PAGES for snippet in blocks(page, "yaml")):
        Path("snippet.yaml").write_text(snippet)
        cli.main(["sweep", "snippet.yaml", "--dry-run", *(["--methods", "fedavg"] * ("methods" not in snippet))])
    assert "seed0" in capsys.readouterr().out


def test_the_guides_project_goes_to_a_table(saved_files, capsys):
    cli.main(["sweep", "study.yaml", "--rounds", "2", "--seeds", "0", "--methods", "fedavg", "--wandb", "disabled"])
    cli.main(["compare", "runs/study"])
    assert "val_mae on the clients' validation data (lower is better)" in capsys.readouterr().out


def test_links_lead_somewhere():
    """`make docs` checks their anchors too."""
    for page in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_table_of_methods_is_complete():
    readme, table = (page.read_text(encoding="utf-8") for page in (PAGES[0], ROOT / "docs/methods.md"))
    assert set(re.findall(r"api/methods.md#(\w+)", table)) == built_in().keys()
    count = f"{len(built_in().keys() - {'centralised', 'faults'})} built-in methods"
    assert count in readme and count in table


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
