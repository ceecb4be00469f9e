"""Makes nearly valid input, by changing a few places in a valid one."""

import copy
import math

from hypothesis import strategies as st

# No whole number here is both a valid length and a large one, so every answer is short.
ODD_JSON = [
    *(None, True, False, -1, 0, 1, 2, 21, 2**31, 2**63, -(2**63) - 1, 10**400),
    *(0.5, -0.0, 2.0, 1e-320, 1e308, math.inf, math.nan),
    *("", " ", "a", "1", "none", "tool", "{", "\0", "\n\ndata: ", "\u2028é🙂", "\ud800", '"\\ud800"', "<|im_end|>"),
    *([], [[]], [None], [""], [1], ["a", 1], {}, {"": None}, {"1": 1}, {"type": "text"}),
]


def places_in(value):
    """Each is a list or a dict, with one of its keys."""
    if isinstance(value, (list, dict)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@st.composite
def mutations_of(draw, valid, odd_values=ODD_JSON):
    """Some of the fields are left out, and up to three places get an odd value or that of another place."""
    rng = draw(st.randoms(use_true_random=True))
    required = list(valid)[:2]
    result = {name: copy.deepcopy(value) for name, value in valid.items() if name in required or rng.random() < 0.6}
    for _ in range(rng.randint(0, 3)):
        places = list(places_in(result))
        (container, key), (other, other_key) = rng.choice(places), rng.choice(places)
        container[key] = copy.deepcopy(rng.choice(odd_values) if rng.random() < 0.8 else other[other_key])
    return result
