"""The ways to install anyshard, each in a new environment outside the checkout."""

import re
import subprocess
import sys

import pytest

from tests.paths import ROOT
from tests.server.servers import Server

pytestmark = [pytest.mark.slow, pytest.mark.hub, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
# Only torch is pinned, as another release may be gigabytes. The rest are the newest, which a user would get.
TORCH = re.search(r"^torch==.*", (ROOT / "requirements-dev.txt").read_text(), re.M)[0]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_from_the_sdist(python, folder):
    build_sdist = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build_sdist, folder, cwd=ROOT)
    run(python, "-m", "pip", "wheel", "--no-deps", *folder.glob("*.tar.gz"), cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel.as_uri()


def url_of_the_last_commit(python, folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("find_source", [wheel_from_the_sdist, url_of_the_last_commit])
def test_generate_and_serve_run(find_source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "environment", cwd=tmp_path)
    python = tmp_path / "environment" / "bin" / "python"
    source = find_source(python, tmp_path)

    run(python, "-m", "pip", "install", TORCH, source, cwd=tmp_path)
    generate = [python.with_name("anyshard"), "generate", MODEL, "--ranks", 2, "--bits", 8, "--prompt", QUESTION]
    assert "Paris" in run(*generate, cwd=tmp_path)

    run(python, "-m", "pip", "install", "anyshard[serve]", cwd=tmp_path)  # which adds the extra to what is installed
    monkeypatch.setattr(sys, "executable", str(python))
    with Server(tmp_path / "log", MODEL, "--ranks", 2, "--bits", 8) as server:
        assert "Paris" in server.chat(QUESTION, temperature=0).choices[0].message.content
        assert "<html" in server.http.get("/").text
