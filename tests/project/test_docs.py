"""The manual's examples, run as they stand, and its links."""

import contextlib
import re
import shlex
import subprocess
import sys
from unittest import mock

import pytest

from anyshard.cli import main
from tests.paths import ROOT

RELEASES = ["f97299d", "28afa60"]


def pages_in(root):
    return [root / "README.md", *sorted((root / "docs").glob("*.md"))]


PAGES = pages_in(ROOT)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("anyshard ")]


def pages_with(find):
    """Of the pages that run a real model, only the README does so by default."""
    cases = []
    for page in filter(find, PAGES):
        marks = [pytest.mark.hub] if "HuggingFaceTB/" in str(find(page)) else []
        if marks and page.name != "README.md":
            marks.append(pytest.mark.slow)
        cases.append(pytest.param(page, id=page.name, marks=marks))
    return cases


def run(examples, folder):
    names = {"__name__": "example"}
    with contextlib.chdir(folder):
        for example in examples:
            exec(example, names)


def run_python_examples(page, on_ranks, folder):
    examples = blocks(page, "python")
    starts_own_ranks = re.compile(r"ash\.(launch|LLM)\(").search
    run(filter(starts_own_ranks, examples), folder)
    if for_each_rank := [each for each in examples if not starts_own_ranks(each)]:
        on_ranks(3, run, for_each_rank, folder)


def run_commands(page, folder, capfd):
    for command in commands(page):
        started = mock.patch.multiple(sys, argv=command, stdin=None)
        with contextlib.chdir(folder), started, pytest.raises(SystemExit) as ended:
            main()
        text, errors = capfd.readouterr()
        assert ended.value.code == 0, errors
        assert command[1] != "generate" or "Paris" in text


@pytest.mark.parametrize("page", pages_with(lambda page: blocks(page, "python")))
def test_python_examples(page, on_ranks, tmp_path):
    run_python_examples(page, on_ranks, tmp_path)


@pytest.mark.parametrize("page", pages_with(commands))
def test_commands(page, tmp_path, capfd):
    run_commands(page, tmp_path, capfd)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_manuals_examples_run_unchanged(release, on_ranks, tmp_path, capfd):
    archive = subprocess.check_output(["git", "archive", release, "README.md", "docs"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tmp_path, check=True)
    for page in pages_in(tmp_path):
        (folder := tmp_path / page.stem).mkdir()
        run_python_examples(page, on_ranks, folder)
        run_commands(page, folder, capfd)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
