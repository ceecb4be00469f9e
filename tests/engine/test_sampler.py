"""The sampler's rules against transformers' logits processors."""

import numpy as np
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from anyshard.engine.options import Options
from anyshard.engine.sampler import Sampler
from anyshard.engine.scores import score_of
from anyshard.spec.model_spec import GenerationRules

TOKENS = st.integers(1, 4)
SEQUENCES = st.lists(st.lists(TOKENS, min_size=1, max_size=3).map(tuple), min_size=1, max_size=4, unique=True)


@given(st.lists(TOKENS, min_size=1, max_size=9), SEQUENCES, SEQUENCES, st.integers(1, 4), st.sampled_from([0.7, 1.3]))
def test_the_rules_of_a_generation_config_are_transformers(history, biased, banned, ngram, penalty):
    logits, biases = (
        torch.randn(1, 6, generator=torch.Generator().manual_seed(sum(history))),
        dict.fromkeys(biased, 0.3),
    )
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.SequenceBiasLogitsProcessor(biases),
            transformers.NoRepeatNGramLogitsProcessor(ngram),
            transformers.NoBadWordsLogitsProcessor(list(map(list, banned))),
        ]
    )
    rules = GenerationRules(
        repetition_penalty=penalty,
        no_repeat_ngram_size=ngram,
        sequence_biases=tuple(biases.items()),
        banned_sequences=tuple(banned),
    )
    found = Sampler(Options(), rules, 1)._adjusted(logits[0].numpy(), history[:1], history[1:])
    assert found.tolist() == processors(torch.tensor([history]), logits.clone())[0].tolist()


def test_equally_likely_tokens_come_in_the_order_of_their_ids():
    assert list(score_of(0, np.array([0, 1, 2, 1, 1, 1], np.float32), 3).top) == [2, 1, 3]
