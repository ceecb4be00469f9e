"""The log-probabilities of tokens, under the model's own logits."""

import math
from typing import NamedTuple

from torch import Tensor

from anyshard._kernels import kernel_set
from anyshard._native import log_probabilities


class Score(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in its place, the best first, with their log-probabilities


def score_of(token: int, logits: Tensor, top: int) -> Score:
    if token >= len(logits):  # some models take ids that they cannot give
        return score_of(0, logits, top)._replace(token=token, logprob=-math.inf)
    likeliest = logits.topk(min(top, len(logits))).indices.tolist() if top else []
    own, *others = log_probabilities(kernel_set(), logits, [token, *likeliest])
    if math.isnan(own):
        raise RuntimeError("the model's logits are not finite numbers")
    return Score(token, own, dict(zip(likeliest, others)))
