"""Prints the calls of attention for which torch and the prediction choose different back ends."""

import json
import sys
import warnings
from itertools import product

import torch

from pytest_gpubudget.model import cards
from pytest_gpubudget.predict.composites import attention

BACK_ENDS = {0: None, 1: "flash", 2: "efficient", 3: "cudnn"}
OPTIONS = {
    "dtype": (torch.float32, torch.bfloat16, torch.float16),
    "widths": (*((n, n) for n in (20, 64, 128, 160, 192, 256, 320)), (192, 128), (64, 160)),
    "lengths": ((1, 1), (1, 100), (100, 1), (100, 100), (128, 100)),
    "group": (1, 4),
    "mask": (None, "causal", "fixed", "learnt"),
    "dropout": (0.0, 0.1, 0.25),
    "trains": (False, True),
}


def arguments(dtype, widths, lengths, group, mask, dropout, trains):
    def tensor(*shape, learns=trains):
        return torch.empty(shape, dtype=dtype, device="cuda", requires_grad=learns)

    has_bias = mask in ("fixed", "learnt")
    return {
        "query": tensor(2, 8, lengths[0], widths[0]),
        "key": tensor(2, 8 // group, lengths[1], widths[0]),
        "value": tensor(2, 8 // group, lengths[1], widths[1]),
        "attn_mask": tensor(*lengths, learns=mask == "learnt") if has_bias else None,
        "dropout_p": dropout,
        "is_causal": mask == "causal",
        "enable_gqa": group > 1,
    }


def main(name):
    warnings.simplefilter("ignore")
    card, chosen, wrong = cards.find(name), set(), []
    for values in product(*OPTIONS.values()):
        given = arguments(*values)
        chosen.add(real := BACK_ENDS[torch._fused_sdp_choice(**given)])
        if (ours := attention.choose(card, given)) != real:
            wrong.append([real, ours, *map(str, values)])
    print(json.dumps({"chosen": sorted(filter(None, chosen)), "wrong": wrong}))


if __name__ == "__main__":
    main(*sys.argv[1:])
