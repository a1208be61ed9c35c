"""bitsandbytes' products, in the parts that they have on CUDA."""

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


def product_in_8_bits(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """It is summed in 32 bits. Columns with outliers are multiplied apart, unquantized."""
    source, outliers, operators = given["A"], given["outlier_cols"], torch.ops.bitsandbytes
    sums = operators.int8_linear_matmul(given["CA"], given["CB"])
    result = operators.int8_mm_dequant(
        sums, given["SCA"], given["SCB"], source.dtype, given["bias"]
    )
    del sums
    if outliers is None or not outliers.numel():
        return result, source.new_empty(0)
    columns = source[:, outliers]
    weights = operators.int8_vectorwise_dequant(given["CB"][:, outliers], given["SCB"])
    return result.addmm(columns, weights.to(source.dtype).t()), columns


#: By the operator's name. Each takes the arguments by name.
PARTS = {
    "bitsandbytes::gemm_4bit": product_in_4_bits,
    "bitsandbytes::int8_mixed_scaled_mm": product_in_8_bits,
}
