"""The generated reference in docs/api/, and the order of the flags in --help."""

import argparse
import importlib
import importlib.util
import re
import runpy
import sys
from dataclasses import dataclass

import pytest
from markdown import markdown

from fl_lightning import cli
from fl_lightning.experiment.flags import flag_of
from fl_lightning.experiment.settings import TYPES
from fl_lightning.methods import Client, Method, Server
from support import IMAGE_RECIPES, ROOT

PAGES_OF = {
    "fl_lightning": "trainer data",
    "fl_lightning.methods": "methods method client server",
    "fl_lightning.authoring": "method client server trainer",
    "fl_lightning.data": "data",
    "fl_lightning.data.partition": "data",
    "fl_lightning.guiding": "data",
    "fl_lightning.recipe": "tools",
    "fl_lightning.testing": "tools",
    "fl_callbacks": "callbacks",
    "fl_callbacks.analytic": "callbacks",
}


@pytest.fixture(scope="module")
def reference():
    spec = importlib.util.spec_from_file_location("reference", ROOT / "docs/_site/reference.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def text_of(page):
    return (ROOT / f"docs/api/{page}.md").read_text(encoding="utf-8")


def headings_of(page):
    return re.findall(r"^#+ (.*)", text_of(page), re.M)


def anchors_of(page):
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings_of(page)]


def test_no_page_is_stale_on_any_machine(reference, monkeypatch):
    for name, value in {"COLUMNS": "31", "WANDB_PROJECT": "another", "FL_LIGHTNING_DATA": "elsewhere"}.items():
        monkeypatch.setenv(name, value)
    pages = reference.pages()
    assert pages.keys() == {file.name for file in reference.FOLDER.iterdir()}
    for name, text in pages.items():
        assert text == text_of(name.removesuffix(".md")), f"docs/api/{name} is stale. Run `make reference`."
        assert not re.search(rf":::|:\w+:`| at 0x|<factory>|{re.escape(str(ROOT))}", text)


@pytest.mark.parametrize("package", PAGES_OF)
def test_every_exported_name_is_described(package):
    pages = PAGES_OF[package].split()
    shown = {heading.rpartition(".")[2] for page in pages for heading in headings_of(page)}
    constants = {name for page in pages for name in re.findall(r"^\| `([A-Z_]+)` \| \w*", text_of(page), re.M)}
    assert not set(importlib.import_module(package).__all__) - shown - constants


@pytest.mark.parametrize("kind", [Method, Client, Server])
def test_every_hook_and_member_is_described(kind):
    page = kind.__name__.lower()
    shown = {*headings_of(page), *re.findall(r"^\| `(\w+)` \|", text_of(page), re.M)}
    assert not {name for name in vars(kind) if name[0] != "_"} - shown


def test_every_setting_is_described():
    assert not [name for name in TYPES if f"\n| `{flag_of(name)} " not in text_of("commands")]


def test_what_has_no_description_is_refused(reference):
    @dataclass
    class Lacking(Method):
        """A method.

        Args:
            first: Is described.
        """

        first: int = 1
        second: int = 2

        def hook(self, third):
            """Does something."""

    @dataclass
    class Bare:
        pass

    def renamed(new):
        """A function.

        Args:
            old: Is gone.
        """

    page = reference.Page("A page")
    for value, message in ((Lacking, "its argument second"), (Bare, "no docstring"), (renamed, "describes old")):
        with pytest.raises(reference.Undocumented, match=message):
            page.entry(2, value.__name__, value)
    with pytest.raises(reference.Undocumented, match="its argument third"):
        page.members(2, "self", Lacking, ["hook"])
    parser = argparse.ArgumentParser(description="a command")
    parser.add_argument("--mute")
    with pytest.raises(reference.Undocumented, match="does not describe mute"):
        reference.add_command(page, "all", parser)


def test_formulas_are_not_taken_for_markup(reference):
    html = markdown(reference.table(["Meaning"], [["a*b*c, |g| and <class> in `a*b`"]]), extensions=["tables"])
    assert "<td>a*b*c, |g| and &lt;class&gt; in <code>a*b</code></td>" in html


def test_anchors_are_unique_and_links_reach_them(reference):
    for page in (file.stem for file in reference.FOLDER.iterdir()):
        assert len(set(anchors_of(page))) == len(anchors_of(page)), page
        for target, anchor in re.findall(r"\]\((?:(\w+)\.md)?#([\w-]+)\)", text_of(page)):
            assert anchor in anchors_of(target or page)


@pytest.mark.parametrize("recipe", [None, *IMAGE_RECIPES], ids=lambda file: file.stem if file else "train")
def test_help_lists_the_common_flags_first(recipe, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["recipe", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(recipe), run_name="__main__") if recipe else cli.main(["train", "--help"])
    groups = re.split(r"^(\w[\w ]*):\n(?=  -)", capsys.readouterr().out, flags=re.M)[1:]
    first, *others = (re.findall(r"^  (--[\w-]+)", group, re.M) for group in groups[1::2])
    assert groups[0] == "flags that most runs need"
    assert " ".join(first) == (
        "--method --dataset --model --clients --alpha --clients-per-round --rounds --local-epochs --lr --seed "
        "--devices --out"
    )
    listed = [*first, *(flag for group in others for flag in group)]
    assert sorted(listed) == sorted([*map(flag_of, TYPES), "--config", "--print-config", "--trust-code"])
