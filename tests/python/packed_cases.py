"""Random 4-bit weights as each maker publishes them, and what they stand for in float64."""

from typing import NamedTuple

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E2M1 = torch.cat((E2M1, -E2M1))
# The column of the eight that each nibble of an AWQ word holds, from the lowest.
AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]


class Quantised(NamedTuple):
    codes: torch.Tensor
    keywords: dict  # For isobit.pack.
    exact: torch.Tensor

    def to(self, device):
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in self.keywords.items()}
        return Quantised(self.codes.to(device), moved, self.exact.to(device))


def in_bytes(nibbles):
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).to(torch.uint8)


def in_words(nibbles, order=range(8)):
    eights = nibbles.unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def _spread(values, group, columns):
    return values.double().repeat_interleave(group, -1)[..., :columns]


def _groups(shape, group):
    return (*shape[:-1], -(-shape[-1] // group))


def mxfp4(*shape, exponents=None):
    nibbles = torch.randint(16, shape)
    if exponents is None:
        exponents = torch.randint(120, 124, _groups(shape, 32))
    scales = torch.where(exponents == 255, torch.nan, 2.0 ** (exponents.double() - 127))
    keywords = {"format": "mxfp4", "scales": exponents.to(torch.uint8)}
    return Quantised(in_bytes(nibbles), keywords, E2M1[nibbles] * _spread(scales, 32, shape[-1]))


def nvfp4(*shape, parts=1):
    """Each of `parts` runs of rows has a global scale of its own."""
    nibbles = torch.randint(16, shape)
    scales = (16 * 8 ** torch.rand(_groups(shape, 16))).to(torch.float8_e4m3fn)
    whole = 4 ** torch.rand(*shape[:-2], parts) / 4096
    exact = E2M1[nibbles] * _spread(scales, 16, shape[-1])
    exact *= _spread(whole, shape[-2] // parts, shape[-2])[..., None]
    keywords = {"format": "nvfp4", "scales": scales, "global_scale": whole}
    return Quantised(in_bytes(nibbles), keywords, exact)


def int4(*shape, format="int4", group=32, has_zeros=True, dtype=torch.bfloat16):
    nibbles = torch.randint(16, shape)
    scales = (4 ** torch.rand(_groups(shape, group)) / 128).to(dtype)
    zeros = torch.randint(16, scales.shape) if has_zeros else torch.full(scales.shape, 8)
    exact = (nibbles - _spread(zeros, group, shape[-1])) * _spread(scales, group, shape[-1])
    if format == "awq":
        codes, zeros = in_words(nibbles.mT, AWQ_COLUMNS), in_words(zeros.mT, AWQ_COLUMNS)
    else:
        codes, zeros = in_words(nibbles), in_words(zeros.mT)
    if format == "int4":
        zeros = zeros.mT
    else:
        codes, scales = codes if format == "awq" else codes.mT, scales.mT
    if format == "gptq":
        zeros = zeros - 0x11111111
    keywords = {"format": format, "scales": scales.contiguous()}
    keywords |= {"zeros": zeros.contiguous()} if has_zeros else {}
    return Quantised(codes.contiguous(), keywords, exact)
