"""What the time model adds to a predicted step.

python benchmarks/gpu_time_cost.py    # about ten minutes
"""

import gc
import random
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from overhead import WORKLOADS, ratio, seconds, synthetic_bars, tiny_layers
from tabulate import tabulate

from pytest_gpubudget.devices.predicted import PredictedBackend
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.model import cards
from pytest_gpubudget.predict.device.stand_ins import standing_in
from pytest_gpubudget.predict.time.launcher import Launcher
from pytest_gpubudget.system import heap

CARD = cards.find("A100")


def predicted(step, is_priced):
    """The seconds of a third step, with all its bookkeeping."""
    unpriced = mock.patch.object(Launcher, "pricing", lambda *_: None)
    meter = Meter(PredictedBackend(CARD))

    def tracked():
        meter.begin_step(recording)
        step()
        meter.end_step(recording)

    with nullcontext() if is_priced else unpriced, heap.retaining(), meter.active():
        recording = meter.begin("tracked")
        for _ in range(2):
            tracked()
        gc.collect()  # Or a full collection, many tiny steps long, falls to either side by chance.
        return seconds(tracked)


def cost(build, pairs):
    times = {True: [], False: []}
    with standing_in(CARD):
        step = build().step
        for _ in range(pairs):
            for is_priced in random.sample(list(times), 2):
                times[is_priced].append(predicted(step, is_priced))
    return ratio(times[True], times[False])


def main():
    torch.set_num_threads(1)
    bars, device = synthetic_bars(), torch.device("cuda")
    rows = [(n, cost(partial(each, bars, device, 1.0), 20)) for n, each in WORKLOADS.items()]
    rows.append(("100 tiny layers", cost(partial(tiny_layers, torch.optim.SGD, device), 300)))
    print(tabulate(rows, ("step", "with ÷ without the time model"), disable_numparse=True))


if __name__ == "__main__":
    main()
