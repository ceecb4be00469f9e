"""Compiles a grammar in a process of its own, before an engine does.

Some small schemas make llguidance overflow its stack, or work for minutes. This file is also that process's program.
"""

import functools
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SCHEMA_BYTES = 64 << 10
LIMITS = LLParserLimits(verbose_errors=False)
_CPU_SECONDS, _WAIT_SECONDS = 1, 60
_LONGEST_FAULT = 300
_STACK_BYTES = 1 << 20  # less than an engine's thread has
MAX_TRIALS = 2  # at a time
_trials = threading.Semaphore(MAX_TRIALS)


def try_grammar(grammar: str) -> None:
    """Raises ValueError unless an engine can safely compile it."""
    data = grammar.encode()
    if len(data) > MAX_SCHEMA_BYTES:
        raise ValueError(f"a request's schemas may have {MAX_SCHEMA_BYTES:,} bytes, and these have more")
    if fault := _find_fault(data):
        raise ValueError(f"the schema cannot be used: {fault}")


@functools.lru_cache(256)
def _find_fault(grammar: bytes) -> str:
    with _trials:
        return _run_trial(grammar)


@functools.lru_cache(256)  # for those who have waited with the same one
def _run_trial(grammar: bytes) -> str:
    command = [sys.executable, "-P", __file__]
    # In a session of its own, it gets no Ctrl-C that is meant for the caller.
    trial = subprocess.run(command, input=grammar, capture_output=True, start_new_session=True, timeout=_WAIT_SECONDS)
    if trial.returncode == -signal.SIGPROF:
        return f"it takes more than {_CPU_SECONDS} s to compile"
    if trial.returncode in (-signal.SIGSEGV, -signal.SIGABRT):
        return "it is too deep"
    if trial.returncode != 0:
        raise RuntimeError(f"the trial of a schema ended with status {trial.returncode}: {trial.stderr.decode()}")
    return trial.stdout.decode().partition("\n")[0][:_LONGEST_FAULT]


def _print_any_error(grammar: str) -> None:
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS)
    error = matcher.get_error()
    matcher.compute_bitmask()
    if not error and matcher.is_error():
        error = "no JSON fits it, or it is too complex"
    sys.stdout.buffer.write(error.encode())


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # whose signal ends the process
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_print_any_error, sys.stdin.buffer.read().decode()).result()


if __name__ == "__main__":
    _main()
