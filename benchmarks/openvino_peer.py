"""The same GGUF file in OpenVINO GenAI. Install it with `pip install --no-deps`, which leaves out its telemetry."""

import itertools
from pathlib import Path

import numpy as np
import openvino
import openvino_genai


class OpenVino:
    """A contender for `benchmarks.contenders`, on its continuous batching, which its `LLMPipeline` uses too."""

    def __init__(self, path: Path, properties: dict[str, object]) -> None:
        scheduling = openvino_genai.SchedulerConfig()
        scheduling.cache_size, scheduling.max_num_batched_tokens, scheduling.dynamic_split_fuse = 2, 8192, False
        properties = properties | {"INFERENCE_NUM_THREADS": 2, "ENABLE_CPU_PINNING": False}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(str(path), scheduling, "CPU", properties)
        self._ids, self._handles = itertools.count(), []

    def prepare(self, requests: int, tokens: int) -> None:
        self.release()

    def release(self) -> None:
        for handle in self._handles:
            handle.cancel()
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        self._handles = []

    def read_prompts(self, prompts: list[list[int]]) -> None:
        config = openvino_genai.GenerationConfig(max_new_tokens=1000, ignore_eos=True, apply_chat_template=False)
        for prompt in prompts:
            ids = openvino.Tensor(np.array([prompt], dtype=np.int64))
            self._handles.append(self._pipeline.add_request(next(self._ids), ids, config))
        self.decode(1)

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            self._pipeline.step()
            assert all(handle.can_read() for handle in self._handles), "a request had no part in a step"
            self.last_tokens = [handle.read()[0].generated_ids[-1] for handle in self._handles]
