"""Refuses a model that cannot fit, before its weights are read."""

from collections.abc import Mapping

import psutil
from transformers import PreTrainedModel

from anyshard._sizes import size_text
from anyshard.distributed import MeshContext
from anyshard.models.inventory import list_weights
from anyshard.quant import QuantFormat
from anyshard.system.resources import free_memory
from anyshard.transport.hosts import ranks_by_host


def require_memory(
    model: PreTrainedModel, formats: Mapping[str, QuantFormat], context: MeshContext | None, counts_experts: bool
) -> None:
    """Raises on every rank if the weights alone need more than all the ranks' hosts have free, swap included."""
    if context and context.device.type != "cpu":
        return
    free = free_memory() + psutil.swap_memory().free
    if context:
        by_rank = context.all_gather_json(free)
        free = sum(by_rank[host.start] for host in ranks_by_host(context.groups[0].locations))
    if (
        needed := sum(each.nbytes for each in list_weights(model, formats) if counts_experts or each.experts == 1)
    ) > free:
        advice = "fewer bits" if formats else "--bits 4, or bits=4"
        raise ValueError(
            f"the model's weights need {size_text(needed)}, and {size_text(free)} of memory is free: "
            f"use {advice}, or more hosts"
        )
