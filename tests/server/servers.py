"""Real servers for the tests, and a tiny model for them."""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx2
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.tiny import tiny_model

CONTEXT = 50_000
NEVER_SAID = "~"
END = "<|im_end|>"
CALL = '{"name": "add", "arguments": {"a": 1}}'
# Once the model has said the first of these tokens, it says the rest. Unasked, it says none of them, and so never ends.
SCRIPT = ["<think>", "\nhmm", "</think>", "\n\nWait.", "<tool_call>", CALL, "</tool_call>", END]
SCRIPT_IDS = list(range(256, 256 + len(SCRIPT)))
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)


def byte_tokenizer():
    """Each byte is a token, so most characters take several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    for text in (*SCRIPT, "<|im_start|>"):
        tokenizer.add_tokens([AddedToken(text, special=text.startswith("<"), normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE)


def save_model(path, family="qwen3"):
    """Its table has a few more tokens than its tokenizer."""
    model = tiny_model(family, vocab_size=270, max_position_embeddings=CONTEXT, eos_token_id=SCRIPT_IDS[-1])
    unasked = [[[token], -50.0] for token in range(256, 270)]
    in_order = [[list(pair), 300.0] for pair in itertools.pairwise(SCRIPT_IDS)]
    model.generation_config.sequence_bias = unasked + in_order
    model.generation_config.suppress_tokens = byte_tokenizer().encode(NEVER_SAID)
    model.save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


class Server:
    """Runs `anyshard serve` on a free port, in a process group of its own."""

    def __init__(self, log_path, model, *flags, launcher=(), **variables):
        self._log_path = log_path
        command = [sys.executable, *launcher, "-m", "anyshard", "serve", model, "--port", 0, *flags]
        with log_path.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stderr=log, env=os.environ | variables, start_new_session=True
            )
        self._family = [psutil.Process(self.process.pid)]
        try:
            self.port = int(wait_until(self._find_port, 200))
        except BaseException:
            self.__exit__()
            raise
        self._family += self._family[0].children(recursive=True)
        self.url, key = f"http://127.0.0.1:{self.port}", variables.get("ANYSHARD_API_KEY", "none")
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=100)
        self.http = httpx2.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=100)
        self.name = self.client.models.list().data[0].id

    def _find_port(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"listening on \S+:(\d+)\n", self.log)
        return found and found[1]

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def processes(self):
        """Its own, and then those of the ranks."""
        return self._family

    def rank(self, number):
        return next(each for each in self._family[1:] if each.environ().get("RANK") == str(number))

    def chat(self, text="hello", **fields):
        messages = fields.pop("messages", [{"role": "user", "content": text}])
        return self.client.chat.completions.create(model=self.name, messages=messages, **fields)

    def complete(self, prompt="hello", **fields):
        return self.client.completions.create(model=self.name, prompt=prompt, **fields)

    def send_only(self, body, path="/v1/completions"):
        """Returns the socket of a request whose response has not been read."""
        data, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode())
        connection.sendall(data)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(each.value for each in samples if each.name == name and each.labels == labels)

    def wait_for_answers(self, count):
        wait_until(lambda: self.metric("anyshard_answers_in_progress") == count)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(psutil.NoSuchProcess):
            self._family += self._family[0].children(recursive=True)
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
