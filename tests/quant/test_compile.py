import pytest
import torch
from torch import nn
from torch.testing import assert_close

import anyshard as ash
from tests.marks import slow_cases

SHAPES = [(70,), (3, 70), (2, 5, 70)]


@pytest.fixture
def model():
    """Its first and last layers are rotated."""
    torch.manual_seed(0)
    layers = nn.Linear(70, 33), nn.ReLU(), nn.Linear(33, 128, bias=False), nn.ReLU(), nn.Linear(128, 5)
    model = ash.quantize(nn.Sequential(*layers), 4, 64, layer_bits={"2": 7}, filter=lambda name, _: name == "2")
    return ash.quantize(model, 4, 64, example_inputs=torch.randn(9, 70)).eval()


@pytest.mark.parametrize("dtype", [torch.float32, *slow_cases(torch.bfloat16)])
@pytest.mark.parametrize("shape", [*SHAPES, (0, 70)])
def test_opcheck(model, shape, dtype):
    x, layer = torch.randn(shape, dtype=dtype, requires_grad=True), model[0]
    arguments = x, layer.codes, layer.scales, layer.bias, 33, 70, 4, 64, False, 0
    for each in (arguments, (*arguments, layer.column_scales)):
        assert set(torch.library.opcheck(torch.ops.anyshard.linear.default, each).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("shape", "backend"), [(SHAPES[-1], "aot_eager"), *slow_cases(*((shape, "inductor") for shape in SHAPES))]
)
def test_compile_with_a_dynamic_batch_and_gradients(model, shape, backend):
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for batch in (4, 9):
        x = torch.randn(batch, *shape, requires_grad=True)
        outputs = compiled(x), model(x)
        assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in outputs))


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_export_save_load_and_aot_inductor(model, shape, tmp_path):
    exported = torch.export.export(model, (torch.randn(4, *shape),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(exported, tmp_path / "model.pt2")
    package = torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "compiled.pt2"))
    for runner in (torch.export.load(tmp_path / "model.pt2").module(), torch._inductor.aoti_load_package(package)):
        for batch in (1, 9):
            assert_close(runner(x := torch.randn(batch, *shape)), model(x))
