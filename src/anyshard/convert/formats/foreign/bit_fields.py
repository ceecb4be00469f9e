"""Takes apart codes that are stored several to a byte or a word."""

import torch
from torch import Tensor
from torch.nn import functional

_WORD_BITS = 32


def byte_fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Unpacks the last dim's bytes, `run` at a time: first the lowest field of each, then the next of each."""
    runs = data.contiguous().unflatten(-1, (-1, run))
    fields = [(runs >> shift if shift else runs) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-2).flatten(-3)


def word_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes in each row of int32 words, which hold them end to end, low bits first."""
    if 8 % bits == 0:
        data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
        return byte_fields(data, bits)[:, :count]
    # A code may lie across two words, so each word is read together with the next.
    unsigned = words.long() & (2**_WORD_BITS - 1)
    pairs = unsigned | functional.pad(unsigned[:, 1:], (0, 1)) << _WORD_BITS
    starts = torch.arange(count) * bits
    return (pairs[:, starts // _WORD_BITS] >> starts % _WORD_BITS & (2**bits - 1)).to(torch.uint8)


def count_words(codes: int, bits: int) -> int:
    return -(-codes * bits // _WORD_BITS)
