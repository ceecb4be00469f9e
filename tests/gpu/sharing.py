"""Lets a test's ranks share the GPUs that there are."""

import os

import torch

import anyshard as ash


def share_gpus():
    """Every rank calls it first. NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
    torch.backends.cudnn.allow_tf32 = False
    ash.init(device="cuda")
