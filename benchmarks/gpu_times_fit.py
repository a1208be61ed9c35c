"""Fitting the constants of the time model to published steps, and its errors on them."""

import itertools
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from pytest_gpubudget.model import cards
from pytest_gpubudget.predict.time import roofline

#: The PCIe cards' data sheets, where they differ from those that the plugin knows.
PCIE = {"A100-80GB PCIe": {"gb_per_s": 1935}, "V100-32GB PCIe": {"fp32": 14.0}}
#: What cannot be over the data sheet.
SHARES = ("fp32", "doubled_fp32", "throttled", "stream", "rows", "tensor_cores")


class Row(NamedTuple):
    file: str
    published: dict
    card: cards.Card
    #: Of one step, in order: a label, its kernels, and whether the host waits for it.
    launches: list

    @property
    def real_s(self):
        return float(self.published["step_ms"]) / 1e3

    @property
    def family(self):
        return self.published.get("family", "gpt2-changes")


def card_of(row):
    name = row["gpu"]
    card, other = cards.find(name), PCIE.get(name, {})
    speeds = replace(card.speeds, fp32=other.get("fp32", card.speeds.fp32))
    return replace(card, gb_per_s=other.get("gb_per_s", card.gb_per_s), speeds=speeds)


class Model:
    """The rows' times for any constants. Each distinct kernel is priced once."""

    def __init__(self, rows):
        self.rows, numbers, self.parts = rows, defaultdict(itertools.count().__next__), []
        for row in rows:
            own = [
                (n, numbers[k, row.card]) for n, each in enumerate(row.launches) for k in each[1]
            ]
            self.parts.append((*np.array(own).T, len(row.launches)))
        self.kernels = list(numbers)

    def predict(self, constants):
        seconds = np.array([roofline.seconds(k, c, c.speeds, constants) for k, c in self.kernels])
        found = []
        for launch, kernel, count in self.parts:
            card_s = np.bincount(launch, seconds[kernel], count)
            host_s = np.full(count, constants.launch_us / 1e6)
            # The step ends after some launch, and all of the card's work from there on.
            found.append(max(host_s.cumsum() + card_s[::-1].cumsum()[::-1]))
        return np.array(found)

    def compared(self, seconds):
        """Of the GPT, what each change saves is compared, and the step that is left."""
        changes = np.flatnonzero([row.file == "gpt2-changes" for row in self.rows])
        found = seconds.copy()
        found[changes] = [*-np.diff(seconds[changes]), seconds[changes[-1]]]
        return found

    def fits(self, groups, rounds=3):
        """Constants for each group of rows, by Gauss-Newton around those for all rows."""
        start = asdict(roofline.FITTED)
        real = np.log(self.compared(np.array([row.real_s for row in self.rows])))
        # Each file counts alike, however many rows it has.
        sizes = Counter(row.file for row in self.rows)
        weights = np.array([sizes[row.file] ** -0.5 for row in self.rows])
        upper = np.array([0.0 if name in SHARES else np.inf for name in start])
        point = np.minimum(np.log(list(start.values())), upper - 1e-9)

        def constants(logs):
            return roofline.Constants(**dict(zip(start, map(float, np.exp(logs)), strict=True)))

        def errors(logs):
            return np.log(self.compared(self.predict(constants(logs)))) - real

        def solve(chosen):
            def residuals(logs):
                return ((here + slopes @ (logs - point)) * weights)[chosen]

            bounds = point - 0.7, np.minimum(upper, point + 0.7)
            return least_squares(residuals, point, bounds=bounds, loss="soft_l1", f_scale=0.02).x

        for _ in range(rounds):
            here = errors(point)
            slopes = (
                np.array([errors(point + 0.01 * d) - here for d in np.eye(len(point))]).T / 0.01
            )
            whole, parts = (
                solve(slice(None)),
                [solve(chosen) for chosen in groups if _ == rounds - 1],
            )
            point = whole
        return constants(whole), [constants(logs) for logs in parts]


def sibling_errors(rows, predicted):
    """Of the ratio of two models of one family, measured in the same way."""
    groups = defaultdict(list)
    for row, seconds in zip(rows, predicted, strict=True):
        groups[row.family, row.published["file"]].append(seconds / row.real_s)
    pairs = (pair for group in groups.values() for pair in itertools.combinations(group, 2))
    return [max(a, b) / min(a, b) - 1 for a, b in pairs]
