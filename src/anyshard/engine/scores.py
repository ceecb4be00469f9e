"""The log-probabilities of tokens, under the model's own logits."""

import math
from typing import NamedTuple

import numpy as np

from anyshard._kernels import serial_kernels
from anyshard._native import log_probabilities


class Score(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in its place, the best first, with their log-probabilities


def score_of(token: int, logits: np.ndarray, top: int) -> Score:
    if token >= len(logits):  # some models take ids that they cannot give
        return score_of(0, logits, top)._replace(token=token, logprob=-math.inf)
    likeliest = _likeliest(logits, min(top, len(logits))) if top else []
    own, *others = log_probabilities(serial_kernels(), logits, [token, *likeliest])
    if math.isnan(own):
        raise RuntimeError("the model's logits are not finite numbers")
    return Score(token, own, dict(zip(likeliest, others)))


def _likeliest(logits: np.ndarray, count: int) -> list[int]:
    """Among equals the lowest id comes first, on any CPU."""
    candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return candidates[np.argsort(-logits[candidates], kind="stable")[:count]].tolist()
