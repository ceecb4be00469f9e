"""Other low-bit kernels. Each function returns one that multiplies `x` by `count` different weights.

onnxruntime and ggml get all their products as one graph, so they pay for one Python call and anyshard for each.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch

THREADS, GROUP = 2, 32
Run = Callable[[], object]


def torch_int4(x: torch.Tensor, n: int, count: int) -> Run:
    k, x = x.shape[1], x.bfloat16()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k), dtype=torch.int32), 1)
    layers = [(packed.clone(), torch.rand(k // GROUP, n, 2).bfloat16()) for _ in range(count)]
    return lambda: [torch.ops.aten._weight_int4pack_mm_for_cpu(x, codes, GROUP, grid) for codes, grid in layers]


def torch_bf16(x: torch.Tensor, n: int, count: int) -> Run:
    x, weight = x.bfloat16(), torch.randn(n, x.shape[1]).bfloat16()
    weights = [weight.clone() for _ in range(count)]
    return lambda: [torch.nn.functional.linear(x, weight) for weight in weights]


def onnxruntime(bits: int, x: torch.Tensor, n: int, count: int) -> Run:
    import onnxruntime as ort
    from onnx import TensorProto, helper, numpy_helper

    (rows, k), random, nodes, weights = x.shape, np.random.default_rng(0), [], []
    for i in range(count):
        codes = random.integers(0, 256, (n, k // GROUP, GROUP * bits // 8), dtype=np.uint8)
        scales = random.random(n * k // GROUP, dtype=np.float32)
        weights += numpy_helper.from_array(codes, f"codes{i}"), numpy_helper.from_array(scales, f"scales{i}")
        sizes = {"K": k, "N": n, "bits": bits, "block_size": GROUP, "accuracy_level": 4}
        nodes.append(
            helper.make_node(
                "MatMulNBits", ["x", f"codes{i}", f"scales{i}"], [f"y{i}"], domain="com.microsoft", **sizes
            )
        )
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [rows, k])]
    outputs = [helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, [rows, n]) for i in range(count)]
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "layers", inputs, outputs, weights), opset_imports=versions, ir_version=10
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Or its threads would go on spinning during the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, feed = ort.InferenceSession(model.SerializeToString(), options), {"x": x.numpy()}
    return lambda: session.run(None, feed)


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """From llama-cpp-python's own libraries, with weights in the repacking buffer wherever it takes them."""

    def __init__(self, kind: str, x: torch.Tensor, n: int, count: int) -> None:
        import gguf
        import llama_cpp

        self._library = ctypes.CDLL(str(Path(llama_cpp.__file__).parent / "lib" / "libggml-cpu.so"))
        call, (rows, k), number = self._call, x.shape, c_int(gguf.GGMLQuantizationType[kind])
        self._backend = call("backend_cpu_init")
        call("backend_cpu_set_n_threads", self._backend, c_int(THREADS))
        registry = call("backend_cpu_reg")
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(
            call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts").value
        )
        device = call("backend_reg_dev_get", registry, c_size_t(0))
        repacking, plain = c_void_p(extras(device)[0]), call("backend_cpu_buffer_type")

        source, row_bytes = torch.randn(64, k), call("row_size", number, c_int64(k)).value
        packed = ctypes.create_string_buffer(64 * row_bytes)
        call("quantize_chunk", number, c_void_p(source.data_ptr()), packed, c_int64(0), c_int64(64), c_int64(k), None)
        data, self._buffers = packed.raw * (n // 64), []
        for buffer_type in (repacking, plain):
            self.close()
            stored, working = (call("init", _Parameters(1 << 22, None, True)) for _ in range(2))
            weights = [call("new_tensor_2d", stored, number, c_int64(k), c_int64(n)) for _ in range(count)]
            self._buffers = [call("backend_alloc_ctx_tensors_from_buft", stored, buffer_type)]
            inputs, self._graph = (
                call("new_tensor_2d", working, c_int(0), c_int64(k), c_int64(rows)),
                call("new_graph", working),
            )
            for weight in weights:
                call("build_forward_expand", self._graph, product := call("mul_mat", working, weight, inputs))
            if call("backend_dev_supports_op", device, product, returns=c_bool):
                break
        self.is_repacked = buffer_type is repacking
        self._buffers.append(call("backend_alloc_ctx_tensors_from_buft", working, plain))
        for weight in weights:
            call("backend_tensor_set", weight, data, c_size_t(0), c_size_t(len(data)))
        call("backend_tensor_set", inputs, c_void_p(x.data_ptr()), c_size_t(0), c_size_t(x.nbytes))

    def _call(self, name: str, *arguments: object, returns: Any = c_void_p) -> Any:
        function = self._library[f"ggml_{name}"]
        function.restype = returns
        return c_void_p(function(*arguments)) if returns is c_void_p else function(*arguments)

    def __call__(self) -> None:
        assert self._call("backend_graph_compute", self._backend, self._graph, returns=c_int) == 0

    def close(self) -> None:
        while self._buffers:
            self._call("backend_buffer_free", self._buffers.pop())

    __del__ = close
