"""bitsandbytes' product in 4 bits, in the parts that it has on CUDA."""

from typing import Any

import torch
from torch import Tensor


def product_in_4_bits(given: dict[str, Any]) -> Tensor:
    """The weight is unpacked for the length of the product.

    For few rows, some cards use the packed weight itself. This is the way that needs more memory.
    """
    source, scales, operators = given["A"], given["absmax"], torch.ops.bitsandbytes
    if (packed := given.get("absmax_8bit")) is not None:  # The scales are quantized too.
        unpacked = operators.dequantize_blockwise(
            packed, scales, given["absmax_code"], 256, torch.float32
        )
        scales = unpacked + given["absmax_offset"]
    weight = operators.dequantize_4bit(
        given["B"], scales, given["blocksize"], given["quant_type"], given["shapeB"], source.dtype
    )
    return torch.nn.functional.linear(source, weight, given["bias"])
