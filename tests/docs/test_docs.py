"""The manual's code runs, its links lead somewhere, and it names all that is public."""

import ast
import inspect
import re

import pytest
import torch

import stoker
from support.manual import LIBRARIES_PAGE, ROOT, code_of, run_code

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.foreign_resources
@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and page != LIBRARIES_PAGE], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_code(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_reference_has_every_public_name_and_argument():
    reference = (ROOT / "docs" / "reference.md").read_text()
    wanted = [f"`stoker.{name}" for name in stoker.__all__]
    wanted += [f"`{name}`" for name in inspect.signature(stoker.DataLoader.__init__).parameters]
    assert [name for name in wanted if name not in reference] == ["`self`"]


def test_every_class_says_what_it_is():
    bare = [
        f"{path.name}: {node.name}"
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert bare == []


@pytest.mark.parametrize("name", stoker.__all__)
def test_every_public_name_has_its_arguments_and_an_example(name):
    public = getattr(stoker, name)
    assert "Example:" in public.__doc__
    if not (isinstance(public, type) and issubclass(public, Exception)):
        torchs = inspect.signature(torch.utils.data.DataLoader).parameters if name == "DataLoader" else ()
        arguments = [each for each in inspect.signature(public).parameters if each not in torchs]
        assert [each for each in arguments if f"{each}: " not in public.__doc__] == []
