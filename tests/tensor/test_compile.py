"""torch.compile on sharded tensors. Inductor takes seconds for each graph, so most cases stop before it."""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyshard as ash
from anyshard import Partial, Replicate, Shard, ShardedTensor
from tests.marks import slow_cases
from tests.ranks import on
from tests.tensor.checks import assert_same_as_one_process
from tests.tiny import whole

ROWS = Shard(0, (4, 0, 3))
BACKENDS = ["aot_eager", *slow_cases("inductor")]


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def written(x):
    y = x * 2
    y[2].add_(1)
    y[1::2] *= y.sum()
    return y.mT, y.view(-1)[::3]


FUNCTIONS = [
    lambda x: x.softmax(0).cumsum(0)[1:] * x.var(0),
    lambda x: F.dropout(x) + torch.randn_like(x),
    lambda x: F.max_pool2d(F.conv2d(x[None, None], x[None, None, :3, :3], padding=1), 2),
    lambda x: (x[:, 0].sort().values, x.topk(1, 0)),
    lambda x: F.cross_entropy(F.embedding(x.argmax(1), x), x.argmin(1)),
    lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    written,
]


@pytest.mark.parametrize("backend", BACKENDS)
@on(3)
def test_functions_forward_and_backward(backend):
    for function in FUNCTIONS:
        torch.manual_seed(0)
        x = torch.randn(7, 5, requires_grad=True)
        sharded = ash.distribute(x, ash.init(), [ROWS])
        assert_same_as_one_process(function, [x], [sharded], compiled(function, backend), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@on(3)
def test_a_module_trains_under_inductor():
    mesh = ash.init()
    torch.manual_seed(0)
    dense, x = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 2)), torch.randn(4, 5)
    model = copy.deepcopy(dense)
    model[0].weight = ash.distribute(model[0].weight, mesh, [ROWS])
    model[2].weight = ash.distribute(model[2].weight, mesh, [Shard(1, ROWS.sizes)])
    ash.replicate(model, mesh)
    for module, batch in ((dense, x), (compiled(model, "inductor"), ash.distribute(x, mesh, [Replicate()]))):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            module(batch).square().sum().backward()
            optimizer.step()
    assert_close(list(map(whole, model.parameters())), list(dense.parameters()))


@on(3)
def test_ways_in_and_out():
    mesh, x = ash.init(), torch.arange(35.0).view(7, 5).requires_grad_()

    def by_hand(x):
        summed = ShardedTensor.from_local(x.to_local().sum(0), x.device_mesh, [Partial()])
        doubled = ShardedTensor.from_local(x.to_local() * 2, mesh, [ROWS])
        return (doubled.redistribute([Shard(1, (1, 1, 3))]) + summed).full_tensor()

    assert_same_as_one_process(lambda x: x * 2 + x.sum(0), [x], [ash.distribute(x, mesh, [ROWS])], compiled(by_hand))


@on(3)
def test_new_shapes_and_layouts_and_plain_tensors():
    def function(x, weight):
        return (x.view(x.shape[0], -1) @ weight).mean(0) * x.shape[0]

    mesh, fast, weight = ash.init(), compiled(function), torch.ones(3, 2, requires_grad=True)
    for sizes in ((4, 0, 3), (3, 2, 2), (1, 5, 3), (2, 2, 6)):
        x = torch.arange(sum(sizes) * 3.0).view(-1, 3).requires_grad_()
        sharded = [ash.distribute(x, mesh, [Shard(0, sizes)]), weight.detach().requires_grad_()]
        with ash.implicit_replication():
            assert_same_as_one_process(function, [x, weight], sharded, fast)


@on(3)
def test_views_that_had_to_move_data_stay_true():
    x = ash.distribute(torch.ones(7, 5), ash.init(), [ROWS])
    row = x.diagonal()
    compiled(lambda x: x.mul_(3))(x)
    assert compiled(lambda row: row + 1)(row).tolist() == [4] * 5
    with pytest.raises(Exception, match="pass its base, or a clone"):
        compiled(lambda row: row.add_(1))(row)
    for view in (x[1:], x.detach(), row):
        with pytest.raises(Exception, match="another argument views"):
            compiled(lambda x, view: (x.add_(1), view * 2))(x, view)
    with pytest.raises(Exception, match="another argument views"):
        compiled(lambda view, twin: (view.add_(1), twin * 2))(x[1:], x[1:])


@pytest.mark.parametrize("backend", BACKENDS)
@on(3)
def test_a_graph_notices_arguments_that_have_come_to_view_each_other(backend):
    x, other = (ash.distribute(torch.ones(7, 5), ash.init(), [ROWS]) for _ in range(2))
    function = compiled(lambda x, y: x.add_(1)[1:] + y, backend)
    function(x, other[1:])
    with torch.compiler.set_stance("fail_on_recompile"):
        function(other, x[1:])
    with pytest.raises(Exception, match="another argument views"):
        function(x, x[1:])
    assert x.tolist() == other.tolist() == [[2] * 5] * 7


@on(3)
def test_leaves_do_not_share_a_gradient_that_a_graph_gives_to_both():
    square, view = compiled(lambda x, y: (x + y).square()), compiled(lambda x: x + 0)
    for function, expected in ((square, 8), (lambda x, y: (view(x) + y) * 3, 6)):
        leaves = [ash.distribute(torch.ones(7, 5), ash.init(), [ROWS]).requires_grad_() for _ in range(2)]
        for _ in range(2):
            function(*leaves).sum().backward()
        assert [each.grad.tolist() for each in leaves] == [[[expected] * 5] * 7] * 2


@on(3)
def test_a_view_that_has_left_a_graph_as_a_copy_cannot_be_written():
    x = ash.distribute(torch.ones(7, 5), ash.init(), [ROWS])
    view = compiled(lambda x: x.add_(1)[1:])(x)
    for write in (lambda view: view.mul_(2), compiled(lambda view: view.mul_(2))):
        with pytest.raises(Exception, match="as a copy|had to move data"):
            write(view)


@pytest.mark.parametrize("backend", BACKENDS)
@on(3)
def test_a_view_that_has_left_a_graph_as_a_copy_raises_once_it_is_out_of_date(backend):
    x, function = ash.distribute(torch.zeros(7, 5), ash.init(), [ROWS]), compiled(lambda x: x.add_(1)[1:], backend)
    increment, negate = (torch.compile(each, backend=backend) for each in (lambda x: x.add_(1).sum(), lambda x: -x))
    for write in (lambda: x.add_(10), lambda: function(x), lambda: increment(x), lambda: increment(x)):
        view, expected = function(x), x[1:].tolist()
        negate(x)
        assert view.tolist() == expected
        write()
        for read in (ash.ShardedTensor.tolist, torch.compile(lambda x: x * 3, backend=backend)):
            with pytest.raises(Exception, match="its base has been written to"):
                read(view)
    tracked = x.clone().requires_grad_() * 1  # torch writes to this one after the graph
    assert function(tracked).tolist() == tracked[1:].tolist()
    base, row = compiled(lambda x: ((y := x * 2), y.view(5, 7)), backend)(x)
    base.add_(1)
    with pytest.raises(RuntimeError, match="its base has been written to"):
        row.tolist()
    assert compiled(lambda x: (x * 0).view(5, 7), backend)(x).add_(1).tolist() == [[1] * 7] * 5


@on(3)
def test_autograd_cannot_record_a_write_to_a_view_that_a_graph_has_hidden_from_it():
    leaf = ash.distribute(torch.ones(7, 5), ash.init(), [ROWS]).requires_grad_()
    argument = leaf * 3
    tail, doubled, doubled_tail, alone = compiled(lambda x: (x[4:], (y := x * 2), y[1:], x + 1))(argument)
    for each in (argument, tail, doubled, doubled_tail, doubled[5]):
        with pytest.raises(RuntimeError, match="a compiled function has returned a view"):
            each.mul_(2)
    write = compiled(lambda x: x.mul_(2).sum())
    write(leaf * 2)
    with pytest.raises(Exception, match="a compiled function has returned a view"):
        write(doubled)
    (alone.mul_(2).sum() + doubled.sum()).backward()
    assert leaf.grad.tolist() == [[12] * 5] * 7


@pytest.mark.parametrize("backend", BACKENDS)
@on(3)
def test_results_share_memory_with_what_they_view_and_nothing_else(backend):
    def program(function, add, x, other):
        (_, earlier, _), (tail, doubled, doubled_tail) = function(x), function(other)
        diagonals = [each.diagonal() for each in (x, other, earlier, doubled)]
        tail.add_(1), doubled_tail.add_(1)
        return add(doubled, earlier), diagonals

    def function(x):
        doubled = x * 2
        return x[4:], doubled, doubled[1:]

    plain = [torch.ones(7, 5), torch.zeros(7, 5)]
    sharded = [ash.distribute(x, ash.init(), [ROWS]) for x in plain]
    fast = compiled(function, backend), compiled(lambda x, y: x.add_(y), backend)
    assert_same_as_one_process(partial(program, function, torch.Tensor.add_), plain, sharded, partial(program, *fast))


@on(3)
def test_an_unused_output_and_a_check_that_is_turned_on_later():
    mesh = ash.init()
    x, function = (
        ash.distribute(torch.ones(7, requires_grad=True), mesh, [ROWS]),
        compiled(lambda x, y: (x * y, x.sum())),
    )
    with ash.implicit_replication():
        function(x, torch.full((7,), mesh.get_rank()))[1].backward()
        assert x.grad.tolist() == [1] * 7
        with ash.strict(), pytest.raises(ValueError, match="same on all ranks"):
            function(x, torch.full((7,), mesh.get_rank()))


@on(3)
def test_what_cannot_be_compiled_is_refused_or_left_out_of_the_graph():
    mesh = ash.init()
    x = ash.distribute(torch.arange(7.0), mesh, [ROWS])
    for function, message in (
        (lambda x: x[x > 2] * 2, "shards' sizes would depend on them"),
        (lambda x: ShardedTensor.from_local(x.to_local(), mesh, [Shard(0)]) * 2, "a Shard that has no sizes"),
        (lambda x: x.masked_scatter(x > 2, x), "steps depend on the values"),
        (lambda x: x.long().bincount(), "depends on the values"),
    ):
        with pytest.raises(Exception, match=message):
            compiled(function)(x)
        assert compiled(function, fullgraph=False)(x).equal(function(x))
    with pytest.raises(Exception, match="checkpoint around the compiled function"):
        compiled(lambda x: checkpoint(torch.softmax, x, 0, use_reentrant=False))(x.detach().requires_grad_())
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(lambda x: x[x.long() + 1])(x)


@on(3)
def test_moving_a_module_keeps_its_parameters():
    layer = ash.replicate(nn.Linear(2, 2), ash.init())
    weight, seen = layer.weight, []
    weight.register_hook(seen.append)
    loss = weight.sum()
    assert layer.to("cpu").weight is weight
    loss.backward()
    assert len(seen) == 1


@on(3)
def test_each_collective_depends_on_the_one_before():
    graphs = []
    x = ash.distribute(torch.ones(7, 5), ash.init(), [ROWS])
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.graph) or graph)
    compiled(lambda x: [x.sum().sin(), x.amax().sin(), x.amin().sin()], backend)(x)
    steps = [node for node in graphs[0].nodes if torch.ops.anyshard.run_step.default in node.args]
    for earlier, later in pairwise(steps):
        token = later.args[3]
        assert token.args[0].args[0] is earlier
    assert len(steps) == 3


@on(3)
def test_a_sum_is_reduced_once_unless_it_changes():
    def function(x):
        total = x.sum(0)
        first = total.exp()
        total += x.sum(0)
        return first + total.sin() + total.cos()

    x = torch.ones(7, 5, requires_grad=True) / 7
    sharded = ash.distribute(x, ash.init(), [ROWS])
    log = assert_same_as_one_process(function, [x], [sharded], compiled(function))
    assert [each.kind for each in log.collectives] == ["all_reduce"] * 2
