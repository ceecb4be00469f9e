"""Imports change nothing in other libraries. Patches come with our first objects, and affect only those."""

import ast
import inspect
import subprocess
import sys
import textwrap

import torch

import anyshard as ash
from tests.paths import ROOT


def run(program, *args):
    """Runs it in a fresh process."""
    subprocess.run([sys.executable, "-c", textwrap.dedent(program), *map(str, args)], check=True, timeout=250, cwd=ROOT)


def test_the_package_imports_no_other():
    run("import sys, anyshard; assert not {'torch', 'transformers', 'wrapt'} & sys.modules.keys()")


def test_type_checkers_see_the_public_names():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(ash))) if isinstance(node, ast.ImportFrom)]
    stated = {each.asname: node.module.removeprefix("anyshard.") for node in imports for each in node.names}
    assert stated == ash._MODULES


def test_names_patch_nothing_and_patches_leave_plain_models_alone(tmp_path):
    run("import sys, tests.project.plain_program as program; program.main(sys.argv[1])", tmp_path)


def test_a_program_loads_an_exported_graph_and_pickled_layers(tmp_path):
    from peft import LoraConfig, inject_adapter_in_model

    model, x = ash.quantize(torch.nn.Sequential(torch.nn.Linear(32, 8))), torch.randn(2, 32)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "graph.pt2")
    torch.save((x, model(x), model), tmp_path / "quantized.pt")
    torch.save(inject_adapter_in_model(LoraConfig(target_modules=["0"]), model), tmp_path / "adapted.pt")
    program = """
        import sys, torch, warnings
        from anyshard import QuantizedLinear

        graph = torch.export.load(f"{sys.argv[1]}/graph.pt2").module()
        x, expected, model = torch.load(f"{sys.argv[1]}/quantized.pt", weights_only=False)
        assert graph(x).equal(expected) and "peft" not in sys.modules

        warnings.filterwarnings("error", "peft .* cannot adapt")
        adapted = torch.load(f"{sys.argv[1]}/adapted.pt", weights_only=False)  # which imports peft
        from peft import LoraConfig, get_peft_model

        assert get_peft_model(model, LoraConfig(target_modules=["0"]))(x).equal(adapted(x))
    """
    run(program, tmp_path)


def test_the_first_sharded_tensor_may_be_made_in_a_compiled_graph():
    program = """
        import torch, anyshard as ash

        @torch.compile(backend="aot_eager", fullgraph=True)
        def double(x, mesh):
            return (ash.ShardedTensor.from_local(x, mesh, [ash.Replicate()]) * 2).to_local()

        double(x := torch.ones(3, requires_grad=True), ash.init()).sum().backward()
        assert x.grad.tolist() == [2, 2, 2]
    """
    run(program)
