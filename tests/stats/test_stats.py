import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

from pytest_gpubudget.stats import ttest

samples = st.lists(st.integers(1, 10_000).map(float), min_size=3, max_size=12, unique=True)


@given(samples, samples)
def test_without_drift_it_is_scipys_welch_test(new, old):
    seen = ttest.welch(new, old)
    logs = np.log(new), np.log(old)
    one_sided = scipy_stats.ttest_ind(*logs, equal_var=False, alternative="greater")
    interval = scipy_stats.ttest_ind(*logs, equal_var=False).confidence_interval(0.95)
    assert seen.p == pytest.approx(one_sided.pvalue, rel=1e-6)
    assert seen.interval == pytest.approx([math.expm1(end) for end in interval], rel=1e-6)


def test_pairs_get_scipys_paired_test():
    old = [10.0, 14.0, 19.0, 12.0, 30.0]
    new = [10.6, 14.5, 20.1, 12.5, 31.8]
    expected = scipy_stats.ttest_rel(np.log(new), np.log(old), alternative="greater").pvalue
    assert ttest.paired(new, old).p == pytest.approx(expected)
    assert expected < 0.001 < 0.3 < ttest.welch(new, old).p


@given(samples, samples, st.floats(1e-6, 1e6))
def test_the_unit_does_not_matter_and_swapping_mirrors(new, old, scale):
    seen = ttest.welch(new, old, drift=0.02)
    scaled = ttest.welch([x * scale for x in new], [x * scale for x in old], drift=0.02)
    assert (scaled.change, scaled.p) == pytest.approx((seen.change, seen.p), abs=1e-6)
    assert ttest.welch(old, new, drift=0.02).p == pytest.approx(1 - seen.p, abs=1e-9)
    assert seen.interval[0] <= seen.change <= seen.interval[1]


@pytest.mark.parametrize(("new", "p"), [(2.0, 0.0), (1.0, 0.5), (0.5, 1.0)])
def test_constant_samples(new, p):
    assert ttest.welch([new] * 3, [1.0] * 3).p == p


@pytest.mark.parametrize("count", [1, 8])
def test_the_interval_covers_no_change_when_the_drift_is_allowed_for(count):
    chance, covered, covered_without = random.Random(0), 0, 0
    for _ in range(1000):
        today = chance.gauss(0, 0.05)
        old = [chance.lognormvariate(0, 0.03) for _ in range(8)]
        new = [chance.lognormvariate(today, 0.03) for _ in range(count)]
        low, high = ttest.welch(new, old, drift=0.05).interval
        covered += low < 0 < high
        low, high = ttest.welch(new, old).interval
        covered_without += low < 0 < high
    assert covered_without < 850 < 930 < covered < 970
