"""Prints the order in memory of each call's result and gradient, for inputs with channels last."""

import json

import torch
from torch import nn
from torch.nn import functional as fn

from .cases import last
from .traces import this_side

IMAGES = """
    fn.pad(x, [1] * 4); fn.pad(x, [1] * 4, "reflect"); fn.pad(x, [1] * 4, "replicate")
    fn.pixel_shuffle(x, 2); fn.pixel_unshuffle(x, 2); fn.channel_shuffle(x, 2)
    fn.group_norm(x, 2); fn.instance_norm(x); x.softmax(1); fn.max_pool2d(x, 2)
    fn.adaptive_avg_pool2d(x, 3); fn.adaptive_max_pool2d(x, 3); fn.interpolate(x, 12)
    fn.interpolate(x, 12, mode="bilinear"); fn.interpolate(x, 4, mode="bicubic", antialias=True)
    torch.cat([x, x], 1); x.roll(1, 2); nn.ConvTranspose2d(32, 8, 2, 2).cuda()(x)
"""
VOLUMES = """
    fn.pad(x, [1] * 6, "reflect"); fn.pad(x, [1] * 6, "replicate"); fn.max_pool3d(x, 2)
    fn.interpolate(x, 8); nn.Conv3d(32, 8, 3).cuda()(x); nn.ConvTranspose3d(32, 8, 2, 2).cuda()(x)
"""
SEQUENCES = "nn.BatchNorm1d(32).cuda()(x); nn.BatchNorm1d(32, affine=False).cuda()(x)"


def orders(call, shape):
    x = last(2, 32, *shape)
    result = eval(call, {"x": x, "fn": fn, "nn": nn, "torch": torch})
    (gradient,) = torch.autograd.grad(result, x, torch.ones_like(result))
    return [sorted(range(x.dim()), key=each.stride, reverse=True) for each in (result, gradient)]


def main():
    found = {}
    with this_side() as side:
        for calls, shape in ((IMAGES, (8, 8)), (VOLUMES, (4, 4, 4)), (SEQUENCES, (8,))):
            for call in calls.strip().replace("\n", ";").split(";"):
                with side.session():
                    found[call.strip()] = orders(call.strip(), shape)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
