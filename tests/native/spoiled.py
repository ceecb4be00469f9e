"""Tensors that look like a good one in some way, and that the native code must not read."""

import torch


def freed(tensor, keep_bytes=0):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(keep_bytes)
    return tensor


class Boasting(torch.Tensor):
    """Claims to be far larger than its memory."""

    @property
    def nbytes(self):
        return self.claimed


def boasting(tensor):
    small = tensor.flatten()[:1].clone().as_subclass(Boasting)
    small.claimed = tensor.nbytes
    return small


def spoiled(tensor):
    """Yields faulty stand-ins for a contiguous tensor of several elements."""
    yield tensor.data_ptr()
    yield tensor.tolist()
    yield freed(tensor)
    yield freed(tensor, tensor.nbytes - 1)
    yield boasting(tensor)
    yield tensor.to("meta")
    yield tensor.to(torch.int8)
    yield tensor.flatten()[1:]
    yield tensor.flatten()[:1].expand(tensor.shape)
    yield torch.stack([tensor, tensor], -1)[..., 0]
