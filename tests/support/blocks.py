"""What the block formats may make of a gradient, in NumPy."""

import numpy as np

BLOCK = 32


def _peaks(flat, reach=0):
    """For each element, the largest magnitude in its block, or within `reach` of it."""
    sizes = np.abs(flat.astype(np.float64))
    if reach:
        return np.lib.stride_tricks.sliding_window_view(np.pad(sizes, reach), 2 * reach + 1).max(1)
    blocks = np.pad(sizes, (0, -len(sizes) % BLOCK)).reshape(-1, BLOCK)
    return blocks.max(1).repeat(BLOCK)[: len(sizes)]


def with_16_bits(flat):
    """FP16, after a power of two has brought each block's peak between 2^14 and 2^15."""
    factors = 2.0 ** (14 - np.maximum(np.floor(np.log2(_peaks(flat))), -112))
    return (flat * factors).astype(np.float16).astype(np.float64) / factors


def assert_within_blocks(found, everyone, bits, reach=0):
    """`everyone` has the ranks' gradients. Their mean is rounded twice, by less than a step each.

    With `reach`, blocks need not begin where the tensor does.
    """
    if not found.size:
        return
    flats = everyone.reshape(len(everyone), -1).astype(np.float64)
    step = 2.0**-11 if bits == 16 else 1 / (2 ** (bits - 1) - 1)
    peaks = np.mean([_peaks(each, reach) for each in flats], 0)
    cut = 0.004 * (peaks > 1e37)  # the largest floats lose that much
    excess = np.abs(found.flatten() - flats.mean(0)) - (2.05 * step + cut) * peaks
    assert excess.max() <= 1e-44, f"element {excess.argmax()} is off by too much"
