"""The manual's examples, run as they stand, and its links."""

import contextlib
import re
import shlex
import sys

import pytest

from anyshard.cli import main
from tests.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("anyshard ")]


def pages_with(find):
    marks = {page: [pytest.mark.hub] * ("HuggingFaceTB/" in str(find(page))) for page in PAGES if find(page)}
    return [pytest.param(page, id=page.name, marks=each) for page, each in marks.items()]


def run(examples, folder):
    names = {"__name__": "example"}
    with contextlib.chdir(folder):
        for example in examples:
            exec(example, names)


@pytest.mark.parametrize("page", pages_with(lambda page: blocks(page, "python")))
def test_python_examples(page, on_ranks, tmp_path):
    examples = blocks(page, "python")
    starts_own_ranks = re.compile(r"ash\.(launch|LLM)\(").search
    run(filter(starts_own_ranks, examples), tmp_path)
    if for_each_rank := [each for each in examples if not starts_own_ranks(each)]:
        on_ranks(3, run, for_each_rank, tmp_path)


@pytest.mark.parametrize("page", pages_with(commands))
def test_commands(page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for command in commands(page):
        monkeypatch.setattr(sys, "argv", command)
        with pytest.raises(SystemExit) as ended:
            main()
        text, errors = capfd.readouterr()
        assert ended.value.code == 0, errors
        assert command[1] != "generate" or "Paris" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
