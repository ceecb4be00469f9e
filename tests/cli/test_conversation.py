"""`generate` with a system message, stop strings and JSON Lines, and `chat`."""

import json
import os
import pty
import select
import subprocess
import sys
import time

import pytest
import torch

import anyshard as ash
from tests.tiny import save_with_tokenizer

SAMPLING = ("--max-new-tokens", 12, "--temperature", 1, "--seed", 0, "--bits", 8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = save_with_tokenizer(tmp_path_factory.mktemp("model"), max_position_embeddings=10**5, eos_token_id=None)
    (path / "chat_template.jinja").write_text("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}>")
    return path


@pytest.fixture(scope="module")
def answer(folder):
    with ash.LLM(folder, bits=8) as llm:
        yield lambda text, tokens=12: llm.generate(text, tokens, 1.0, seed=0)[0].text


def test_system_and_stop(run, folder, answer):
    command, expected = ("generate", folder, "--prompt", "hi", *SAMPLING), answer("<system>Be brief<user>hi>")
    assert run(*command, "--system", "Be brief")[:2] == (0, expected + "\n")
    stops = ("--stop", "never", "--stop", expected[6:9])
    assert run(*command, "--system", "Be brief", *stops)[1] == expected[:6] + "\n"
    code, _, errors = run(*command, "--system", "Be brief", "--no-chat")
    assert code == 1 and "--system needs" in errors


def test_each_json_line_gets_its_answer_or_its_error(run, folder, answer):
    good = ['\ufeff"hi"', '{"id": "x", "messages": [{"role": "user", "content": "yo"}], "max_new_tokens": 3}', " "]
    bad = ["{", "[]", "{}", '{"prompt": ""}', '{"prompt": "a", "temperature": "hot"}', '{"messages": 1}', "[" * 10**5]
    data = "\r\n".join([*good, *bad, '{"prompt": [5], "logprobs": true}']).encode() + b"\n\xff"
    code, text, errors = run("generate", folder, "--jsonl", *SAMPLING, stdin=data)
    first, second, *refused, last, not_text = map(json.loads, text.splitlines())
    assert (first["line"], first["text"]) == (1, answer("<user>hi>"))
    assert (second["id"], second["text"], second["finish_reason"]) == ("x", answer("<user>yo>", 3), "length")
    assert [each["line"] for each in refused if "error" in each] == list(range(4, 11))
    assert len(last["logprobs"]) == 12 and "UTF-8" in not_text["error"]
    assert code == 1 and "8 line(s)" in errors


def test_json_lines_as_a_table_writes_them(run, folder, answer):
    row = '{"prompt": "hi", "messages": null, "max_tokens": 4.0, "top_k": NaN, "topic": "x", "text": "mine"}'
    row = row.replace("{", '{"input_text": "y", ')
    bad = [{"role": "human", "content": "hi"}], [{"role": "user", "text": "hi"}]
    data = "\n".join([row, *(json.dumps({"messages": each}) for each in bad)]).encode()
    _, output, notices = run("generate", folder, "--jsonl", *SAMPLING, stdin=data)
    first, role, key = map(json.loads, output.splitlines())
    assert "not using as options: input_input_text, input_text, topic" in notices and first["input_text"] == "y"
    assert (first["text"], first["topic"], first["input_input_text"]) == (answer("<user>hi>", 4), "x", "mine")
    assert "not 'human'" in role["error"] and "needs content" in key["error"]


def test_no_flag_or_input_is_dropped_without_a_word(run, folder, answer, tmp_path):
    _, text, errors = run("generate", folder, "--prompt", "hi", *SAMPLING, stdin=b"notes\n")
    assert text == answer("<user>notes\n\nhi>") + "\n" and "stopped after 12 tokens" in errors
    assert "given 2 times" in run("generate", folder, "--prompt", "hi", "--adapter", "a", "--adapter", "b")[2]
    assert "cannot be a .gguf file" in run("quantize", folder, "-o", tmp_path / "tuned.gguf")[2]
    assert not os.listdir(tmp_path)


def test_control_characters_in_names_and_errors_are_escaped(run, tmp_path):
    ash.save({"a\x1b[2J": torch.ones(1)}, tmp_path / "file")
    for arguments in ("inspect", tmp_path / "file"), ("inspect", tmp_path / "b\x1b[2J"), ("plan", tmp_path / "\x1b[2J"):
        shown = "".join(run(*arguments)[1:])
        assert "\x1b" not in shown and "x1b[2J" in shown


def test_an_answer_comes_before_the_next_line_and_a_closed_output_ends_quietly(folder):
    command = [sys.executable, "-m", "anyshard", "generate", folder, "--jsonl", "--max-new-tokens", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b'"a"\n')
        assert json.loads(process.stdout.readline())["line"] == 1
        process.stdout.close()
        process.stdin.write(b'"b"\n')
        assert process.wait(60) == 141


def test_chat_remembers_until_it_is_cleared(run, folder, answer):
    code, text, _ = run("chat", folder, *SAMPLING, stdin=b"a\nb\\\nc\n/clear\na\n/exit\nd\n")
    first = answer("<user>a>")
    assert (code, text) == (
        0,
        "".join(f"{each}\n" for each in (first, answer(f"<user>a<assistant>{first}<user>b\nc>"), first)),
    )


def read_until(terminal, wanted):
    seen, deadline = b"", time.monotonic() + 100
    while not wanted(seen):
        assert select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0], seen
        seen += os.read(terminal, 4096)
    return seen


@pytest.mark.slow
def test_in_a_terminal_lines_can_be_edited_and_ctrl_c_stops_only_the_answer(folder, answer):
    arguments = map(str, ("chat", folder, *SAMPLING, "--max-new-tokens", 90000, "--ranks", 2))
    process, terminal = pty.fork()
    if process == 0:
        os.execve(sys.executable, [sys.executable, "-m", "anyshard", *arguments], os.environ | {"TERM": "xterm"})
    try:
        read_until(terminal, lambda seen: seen.endswith(b"> "))
        os.write(terminal, b"i\x01h\n")  # Ctrl-A goes to the start of the line
        expected = answer("<user>hi>", 200)
        word = next(expected[at : at + 8] for at in range(190) if expected[at : at + 8].isprintable()).encode()
        read_until(terminal, lambda seen: word in seen)
        os.write(terminal, b"\x03")
        read_until(terminal, lambda seen: seen.endswith(b"> ") and not select.select([terminal], [], [], 1)[0])
        os.write(terminal, b"\x04")
        assert os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) == 0
    finally:
        os.close(terminal)
