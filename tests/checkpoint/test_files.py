import errno
import io
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
from collections import Counter, OrderedDict, namedtuple
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import anyshard as ash
from anyshard.store import file_header as header
from tests.paths import DATA

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")}, key=str
)


def to_bytes(value):
    ash.save(value, stream := io.BytesIO())
    return stream.getvalue()


def round_trip(value, **options):
    return ash.load(io.BytesIO(to_bytes(value)), **options)


def essence(value):
    """Equal for values that are the same in type and to the bit."""
    if isinstance(value, torch.Tensor):
        plain = value.detach().resolve_conj().resolve_neg()
        width = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(plain.element_size())
        return (
            type(value),
            value.dtype,
            value.shape,
            value.requires_grad,
            (plain.view(width) if width else plain).numpy().tobytes(),
        )
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, (dict, list, tuple)):
        return type(value), [essence(each) for each in (value.items() if isinstance(value, dict) else value)]
    return type(value), repr(value)


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.integers(0, 4), max_size=3))
    data = torch.randint(2 if dtype is torch.bool else 60, (64 * dtype.itemsize,), dtype=torch.uint8)
    tensor = data.view(dtype)[: torch.Size(shape).numel()].view(shape)
    return draw(
        st.sampled_from(
            [
                tensor,
                tensor.permute(*reversed(range(len(shape)))) if shape else tensor,
                tensor.conj(),
                tensor.expand(2, *shape),
            ]
        )
    )


keys = st.one_of(
    st.text(max_size=3),
    st.integers(),
    st.sampled_from(["__metadata__", "__checksums__", "a.b", "\ud800", None, (1, "a"), b"k", 1.5]),
)
numpy_values = [
    np.float32(1.5),
    np.int64(-3),
    np.bool_(True),
    np.arange(6, dtype=">i2").reshape(2, 3).T,
    np.array(["ab", "c"]),
    np.zeros((0, 2)),
    np.array(2.0),
    np.dtype("f2"),
    np.datetime64("2020-01-01"),
    np.str_(""),
]
others = [
    torch.bfloat16,
    torch.device("cpu"),
    torch.Size([2]),
    range(3),
    {1, 2},
    Counter({3: 1}),
    bytes(2000),
    bytearray(b"a"),
    10**30,
]
leaves = st.one_of(
    tensors(),
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
    st.sampled_from(numpy_values + others),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.tuples(inner, inner),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(OrderedDict),
    ),
    max_leaves=12,
)


@given(values)
def test_round_trip_through_a_stream_and_a_file_that_safetensors_opens(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "round-trip"
    ash.save(value, path)
    assert essence(round_trip(value)) == essence(ash.load(path)) == essence(value)
    assert "__checksums__" in safetensors.torch.load_file(path)


def sample():
    shapes = [(10,), (0,), (0, 4), (3, 0, 2), ()]
    return {
        f"t{i}": torch.arange(float(torch.Size(shape).numel())).view(shape) + 1 for i, shape in enumerate(shapes)
    } | {"step": 3}


class Trickle(io.RawIOBase):
    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data[:1000]
        return min(len(data), 1000)

    def read(self, count):
        taken = bytes(self.data[: min(count, 1000)])
        del self.data[: len(taken)]
        return taken


@pytest.mark.parametrize("kind", ["pipe", "socket", "trickle", "fsspec", "fsspec-local"])
def test_several_objects_through_a_stream_then_a_clean_end(kind, tmp_path):
    objects = [sample(), torch.randn(1500, 1500).T, None]
    url = "memory://checkpoint" if kind == "fsspec" else str(tmp_path / "file")
    if kind == "pipe":
        source, sink = (open(end, mode, buffering=0) for end, mode in zip(os.pipe(), ("rb", "wb")))  # noqa: SIM115
    else:
        source, sink = (
            socket.socketpair()
            if kind == "socket"
            else [Trickle()] * 2
            if kind == "trickle"
            else (None, fsspec.open(url, "wb").open())
        )

    def send():
        with nullcontext() if sink is source else sink:
            for each in objects:
                ash.save(each, sink)

    (sender := threading.Thread(target=send)).start()
    if kind not in ("pipe", "socket"):
        sender.join()
    with source or fsspec.open(url, "rb").open() as stream:
        assert essence([ash.load(stream) for _ in objects]) == essence(objects)
        with pytest.raises(EOFError):
            ash.load(stream)


def test_ties_are_stored_once_and_views_store_only_their_elements():
    base = torch.randn(1000, 1000)
    loaded = round_trip({"a": base, "b": base.detach(), "t": base.T})
    assert loaded["a"] is loaded["b"] and loaded["t"].equal(base.T)
    assert len(to_bytes([base, base])) < 4_001_000 and len(to_bytes(base[0, :10])) < 2000
    parameter = nn.Parameter(torch.ones(2))
    first, second = round_trip([parameter, parameter])
    assert first is second and essence(first) == essence(parameter)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_tensors_and_layers():
    x = torch.randn(3, 64)
    for q in (
        torch.quantize_per_tensor(x, 0.1, 3, torch.qint8),
        torch.quantize_per_channel(x, torch.rand(3) + 0.1, torch.arange(3), 0, torch.quint8),
    ):
        assert round_trip(q).equal(q)
    layer = ash.QuantizedLinear.from_linear(nn.Linear(64, 5))
    for into in (lambda module: module, lambda module: module.state_dict()):
        round_trip(layer, into=into(fresh := ash.QuantizedLinear(64, 5)))
        assert fresh(x).equal(layer(x))


def test_any_flipped_or_missing_byte_is_an_error(tmp_path):
    data, path = to_bytes(sample()), tmp_path / "victim"
    damaged = [data[:cut] for cut in range(1, len(data))] + [data[:at] + data[at + 1 :] for at in range(len(data))]
    damaged += [
        data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :] for at in range(len(data)) for mask in (1, 32, 255)
    ]
    for each in damaged:
        path.write_bytes(each)
        for source, name in ((path, "victim"), (io.BytesIO(each), "stream")):
            with pytest.raises(ash.CheckpointError, match=name):
                ash.load(source)
    with pytest.raises(ash.CheckpointError, match="tensor t0 does not match"):
        ash.load(io.BytesIO(data[:-30] + b"!" + data[-29:]))


def with_header(table, data, version=1):
    """A file whose header has a valid checksum, whatever it says."""
    if isinstance(table, dict) and isinstance(table.get("__metadata__"), dict):
        table["__metadata__"].pop("anyshard", None)
    rest = json.dumps(table).removeprefix('{"__metadata__": {').encode()
    length = header._OPENING_BYTES + len(rest)
    opening = header._OPENING.format(version, length, xxhash.xxh3_64_intdigest(rest, seed=version))
    return length.to_bytes(8, "little") + opening.encode() + rest + data


def taken_apart(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def test_limits_and_false_lengths():
    text = json.dumps({"x": {"dtype": "U8", "shape": [2**45], "data_offsets": [0, 2**45]}}).encode()
    for data in (
        len(text).to_bytes(8, "little") + text,
        (99_000_000).to_bytes(8, "little") + b"{",
        b"\xff" * 20,
        (10**5).to_bytes(8, "little") + b"[" * 10**5,
    ):
        with pytest.raises(ash.CheckpointError):
            ash.load(io.BytesIO(data))
    (cycle := []).append(cycle)
    with pytest.raises(ValueError, match="nested more than 100"):
        to_bytes(cycle)
    many = list(torch.arange(100_000))
    assert torch.stack(round_trip(many)).equal(torch.arange(100_000))


def test_other_files_are_named_and_plain_safetensors_load(tmp_path):
    torch.save({}, modern := io.BytesIO())
    torch.save({}, legacy := io.BytesIO(), _use_new_zipfile_serialization=False)
    newer = with_header(*taken_apart(to_bytes(1)), version=2)
    for data, message in (
        (modern.getvalue(), "torch.save"),
        (legacy.getvalue(), "torch.save"),
        (b"version https://git-lfs", "Git LFS"),
        (newer, "version 2.*upgrade"),
    ):
        with pytest.raises(ash.CheckpointError, match=message):
            ash.load(io.BytesIO(data))
    plain = {"b": torch.ones(3).bfloat16(), "a": torch.zeros(0), "c": torch.arange(4)}
    safetensors.torch.save_file(plain, tmp_path / "plain")
    torch.testing.assert_close(ash.load(tmp_path / "plain"), plain)
    ash.save(plain, tmp_path / "ours")
    torch.testing.assert_close({key: safetensors.torch.load_file(tmp_path / "ours")[key] for key in plain}, plain)


@pytest.mark.parametrize(
    "value",
    [
        object(),
        print,
        np.array([None]),
        torch.eye(2).to_sparse(),
        torch.empty(1, device="meta"),
        namedtuple("Pair", "a")(1),
    ],
)
def test_what_cannot_be_saved_is_refused_before_a_byte_is_written(value):
    with pytest.raises(TypeError, match=r"at \['a'\]\[1\]"):
        ash.save({"a": [torch.ones(10**6), value]}, stream := io.BytesIO())
    assert not stream.getvalue()


@pytest.mark.parametrize("through", ["path", "stream"])
def test_into_fills_in_place_after_checking_everything(through, tmp_path):
    x = torch.randn(3, 4)
    ash.save({"a": x, "tied": x, "b": [torch.ones(2)], "step": 7}, path := tmp_path / "file")

    def load(into):
        return ash.load(path if through == "path" else io.BytesIO(path.read_bytes()), into)

    into = {"a": nn.Parameter(torch.zeros(3, 4)), "tied": torch.zeros(4, 3).T, "b": [torch.zeros(2)], "step": 0}
    for change, message in (
        ({"b": [torch.zeros(3)]}, r"\['b'\]\[0\]"),
        ({"b": [torch.zeros(2).double()]}, "float64"),
        ({"extra": 1}, r"only `into` has \['extra'\]"),
        ({"step": torch.zeros(1)}, "not a tensor"),
    ):
        with pytest.raises(ValueError, match=message):
            load(into | change)
    with pytest.raises(ValueError, match=r"only the checkpoint has \['tied', 'b', 'step'\]"):
        load({"a": into["a"]})
    before = dict(into)
    assert not into["a"].any() and load(into) is into and into["step"] == 7
    assert all(into[key] is before[key] and into[key].equal(x) for key in ("a", "tied")) and before["b"][0].all()


def test_training_state_resumes_exactly():
    def start():
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2]),
        }

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(4, 2)).square().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()

    step(state := start())
    data, generators = to_bytes(state), round_trip((torch.get_rng_state(), random.getstate(), np.random.get_state()))
    resumed = ash.load(io.BytesIO(data), into=start())
    for each in (state, resumed):
        torch.set_rng_state(generators[0]), random.setstate(generators[1]), np.random.set_state(generators[2])
        step(each), step(each)
    assert to_bytes(state) == to_bytes(resumed)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    ash.save("old", path := tmp_path / "file")
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    killed = "import os, sys, anyshard; os.fsync = lambda _: os.kill(os.getpid(), 9); anyshard.save(1, sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", killed, path]).returncode == -9
    with monkeypatch.context() as patch, pytest.raises(OSError, match="file"):
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(errno.EIO, "failed")))
        ash.save("new", path)
    assert ash.load(path) == "old" and sorted(tmp_path.iterdir()) == [path, link]
    ash.save("new", link)
    assert ash.load(path) == "new" and link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


FULL_DISK = """
import os, sys, pytest, torch, anyshard as ash
os.chdir(sys.argv[1])
for save, load, path in ((ash.save, ash.load, "file"), (ash.save_sharded, ash.load_sharded, "folder")):
    save([torch.ones(3)], path)
    before = list(os.walk("."))
    with pytest.raises(OSError, match=f"No space left.*{path}"):
        save([torch.ones(10**6)], path)
    assert load(path)[0].tolist() == [1, 1, 1] and list(os.walk(".")) == before
"""


def test_a_full_disk_leaves_the_old_checkpoint(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs mount namespaces")
    script = 'mount -t tmpfs -o size=1m none "$2" && "$0" -c "$1" "$2"'
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, sys.executable, FULL_DISK, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_version_1_file_loads():
    assert essence(ash.load(DATA / "file-v1.safetensors")) == essence(sample() | {"more": [numpy_values, others]})


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu])
def test_safetensors_reads_the_rarer_8_bit_floats(dtype, tmp_path):
    ash.save({"x": torch.ones(3).to(dtype)}, tmp_path / "file")
    for found in (load_file(tmp_path / "file")["x"], ash.load(tmp_path / "file")["x"]):
        assert found.dtype is dtype and found.float().tolist() == [1, 1, 1]


@pytest.mark.parametrize("url", ["nowhere://a/b", Path("s3://bucket/run"), "simplecache::nowhere://a/b"])
def test_a_url_is_not_taken_for_a_path(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = {"x": torch.ones(3)}
    for call in (partial(ash.save, state), partial(ash.save_sharded, state), ash.load, ash.load_sharded):
        with pytest.raises(ValueError, match="is a URL|Protocol not known"):
            call(url)
    assert not list(tmp_path.iterdir())
