"""What `into` fills, and what it refuses."""

import gzip
import io
from collections import UserDict

import pytest
import torch
from torch import nn, optim
from torch.ao.quantization import PerChannelMinMaxObserver

import anyshard as ash
from tests.checkpoint.test_files import round_trip


def scheduler(kind, *args):
    return kind(optim.SGD(nn.Linear(1, 1).parameters()), *args)


def test_nothing_is_passed_over_silently():
    model = nn.Linear(2, 2)
    for saved, into, message in (
        ({"m": model}, UserDict(m=model), "UserDict cannot be filled"),
        (torch.get_rng_state(), torch.Generator(), "Generator cannot be filled"),
        ({"lr": 1}, {"lr": 1, "new": 2}, r"only `into` has \['new'\]"),
        (scheduler(optim.lr_scheduler.StepLR, 1), scheduler(optim.lr_scheduler.CosineAnnealingLR, 5), "T_max"),
        (optim.SGD(model.parameters()), optim.AdamW(model.parameters()), "another kind"),
    ):
        with pytest.raises(ValueError, match=message):
            round_trip([saved], into=[into])


def test_an_object_does_not_get_its_own_tensors_back():
    class Replay:
        def __init__(self, value):
            self.items = torch.full((3,), value)

        def state_dict(self):
            return {"items": self.items}

        def load_state_dict(self, state):
            self.items.zero_().add_(state["items"])

    assert round_trip(Replay(5), into=Replay(1)).items.tolist() == [5] * 3


def test_optimizer_state_of_any_shape_loads():
    parameters = [nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(7))]

    def closure():
        (loss := sum(p.pow(4).sum() for p in parameters)).backward()
        return loss

    (trained := optim.LBFGS(parameters, max_iter=2)).step(closure)
    loaded = round_trip(trained, into=optim.LBFGS(parameters))
    assert loaded.state[parameters[0]]["d"].equal(trained.state[parameters[0]]["d"])


def test_a_cut_in_a_compressed_stream_is_not_a_clean_end():
    data = io.BytesIO()
    with gzip.open(data, "wb") as stream:
        for _ in range(3):
            ash.save(torch.randn(20), stream)
    for length in range(2, len(data.getvalue()), 7):
        with gzip.open(io.BytesIO(data.getvalue()[:length])) as stream, pytest.raises(ash.CheckpointError):
            for _ in range(4):
                ash.load(stream)


class Growing(nn.Module):
    def __init__(self, history):
        super().__init__()
        self.history = history

    def get_extra_state(self):
        return {"history": self.history}

    def set_extra_state(self, state):
        self.history = state["history"]


def test_modules_whose_state_takes_its_shape_as_it_loads(tmp_path):
    def build(history):
        return nn.ModuleList([Growing(history), PerChannelMinMaxObserver(), nn.LazyLinear(2), nn.BatchNorm1d(3)])

    saved, fresh = build([torch.ones(3), torch.zeros(2)]), build([torch.ones(1)])
    for module in saved[1:]:
        module(torch.randn(4, 3))
    ash.save(saved, tmp_path / "file")
    wrong = build([])
    wrong[3] = nn.BatchNorm1d(4)
    with pytest.raises(ValueError, match="does not fit `into` at .*3.weight"):
        ash.load(tmp_path / "file", into=wrong)
    assert wrong[0].history == [] and not len(wrong[1].min_val)
    ash.load(tmp_path / "file", into=fresh)
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)
