"""The temporary storage of CUB's scans and sorts.

The tiles are those for an A100. Another card's change a sort's storage by a few percent of itself.
"""

from pytest_gpubudget.predict.kernels.plan import parts, round_up
from pytest_gpubudget.tracking.internals import RELEASE

_DIGIT_BITS, _DIGITS = 8, 256


def scan(count: int, item_bytes: int) -> int:
    """A flag and a total for each tile, and for a warp of padding."""
    tiles = 32 + parts(count, 128 * (60 // max(item_bytes, 4)))
    extra = [1] if RELEASE >= (2, 11) else []  # These are built with CUDA 13.
    if item_bytes == 2:  # CUB does not know torch's halves, and keeps flags and totals apart.
        return _aligned(4 * tiles, 2 * tiles, 2 * tiles, *extra)
    return _aligned(tiles * 2 * max(item_bytes, 4), *extra)


def sort(count: int, key_bytes: int, value_bytes: int, bits: int) -> int:
    """A radix sort by `bits` of the keys. With several passes, it needs a second copy of all."""
    if count <= 256 * (76 // max(key_bytes, value_bytes, 4)):
        return 1
    passes = parts(bits, _DIGIT_BITS)
    tiles = parts(count, 3840 if key_bytes == 8 else 3072)
    spare = (count * key_bytes, count * value_bytes) if passes > 1 else ()
    return _aligned(passes * _DIGITS * 8, tiles * _DIGITS * 4, *spare, passes * 4)


def segmented_sort(count: int, key_bytes: int, value_bytes: int) -> int:
    return _aligned(count * key_bytes, count * value_bytes)


def _aligned(*sizes: int) -> int:
    return sum(round_up(size, 256) for size in sizes) + 255


#: Of one tile, which is all that the scans over thread blocks or distinct indices have as a rule.
SCAN_BY_KEY = _aligned(33 * 16, 1)
