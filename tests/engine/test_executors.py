"""Requests and their tokens outlive the ranks that run them."""

import subprocess
import sys
from queue import SimpleQueue

import pytest

import anyshard as ash
from anyshard.chat.grammars import Grammars
from anyshard.engine.commands import Prompt
from anyshard.engine.core import Engine
from anyshard.engine.loading import Loader
from anyshard.engine.options import Options
from anyshard.engine.settings import Settings
from anyshard.spec.widths import Widths

OPTIONS = {"max_new_tokens": 90, "temperature": 1.0, "seed": 5, "logprobs": True, "ignore_eos": True}


def test_answers_go_on_with_the_same_bits_after_a_rank_is_lost(variant):
    def loader(shares, split="auto"):
        settings = Settings(model=str(variant("llama")), shares=shares, split=split, widths=Widths(4))
        return Loader(settings, settings.find_sources())

    prompts, commands, answers = [[5, 6, 7], list(range(3, 80))], SimpleQueue(), {}
    first, second = loader([1, 2]), loader([1, 1], "layers")
    engine, doomed = Engine(first.settings, first.encoder(), Grammars(None, 101, ())), first.start(first.backends())
    commands.put([Prompt(index, tokens, Options(**OPTIONS), False) for index, tokens in enumerate(prompts)])
    result, steps = doomed.result, iter(range(10, -1, -1))
    doomed.result = lambda: result() if next(steps, 1) else (doomed.monitors[0].pool.kill(), result())[1]

    def report(updates):
        answers.update({each.id: each.outcome for each in updates})
        if len(answers) == len(prompts):
            commands.put(None)

    with pytest.raises(RuntimeError, match="rank 1 was killed"):
        engine.serve(doomed, commands, report)
    assert not answers
    engine.serve(second.start(second.backends()), commands, report)
    with ash.LLM(variant("llama"), bits=4) as llm:
        assert [answers[0], answers[1]] == llm.generate(prompts, **OPTIONS)


@pytest.mark.parametrize("bits", [4, None])
def test_a_program_that_never_closes_its_ranks_exits(bits, variant):
    program = f"""
import sys, anyshard
llm = anyshard.LLM(sys.argv[1], ranks=2, bits={bits})
stream = llm.stream([5, 6, 7], max_new_tokens=90, ignore_eos=True)
print(len(llm.generate([[5, 6]], 3, ignore_eos=True)[0].tokens))
"""
    done = subprocess.run([sys.executable, "-c", program, variant("llama")], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"3\n", b"")
