"""The timeline of host and card, and the roofline, on any sequence of launches."""

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from pytest_gpubudget.model import cards
from pytest_gpubudget.predict.time import products, roofline
from pytest_gpubudget.predict.time.launches import Launch, Launches
from pytest_gpubudget.predict.time.timeline import GpuSteps

MICROSECONDS = st.integers(1, 500).map(lambda us: us / 1e6)
CALLS = st.lists(st.tuples(MICROSECONDS, MICROSECONDS, st.booleans()), min_size=1, max_size=20)
SIDES = st.integers(2, 20_000)


def timed(calls):
    steps = GpuSteps(Launches(cards.find("A100")), [])
    steps.begin_step()
    for number, (host_s, busy_s, waits) in enumerate(calls):
        launch = Launch(f"kernel{number}", host_s, {"memory": busy_s})
        launch.waits = waits
        steps.add([(launch, (__file__, number + 1), None, "forward")])
    steps.end_step()
    return steps.time()


@given(CALLS)
def test_a_step_lies_between_full_overlap_and_none_and_its_lines_add_up(calls):
    time, (host_s, busy_s, _) = timed(calls), map(sum, zip(*calls, strict=True))
    step_s = time.step_s.median
    assert max(host_s, busy_s) <= step_s <= host_s + busy_s + 1e-9
    assert time.least_s < step_s < time.most_s
    assert sum(line.cost.step_s for line in time.lines) == approx(step_s, abs=1e-7)
    assert sum(cost.busy_s for cost in time.kernels.values()) == approx(busy_s, abs=1e-7)


@given(CALLS)
def test_waiting_never_saves_time_and_after_each_launch_it_ends_all_overlap(calls):
    never, always = ([(host, busy, waits) for host, busy, _ in calls] for waits in (False, True))
    least, some, most = (timed(each).step_s.median for each in (never, calls, always))
    assert least <= some <= most == approx(sum(host + busy for host, busy, _ in calls))


@given(SIDES, SIDES, SIDES, st.sampled_from(["T4", "V100", "A10", "A100", "H100", "4090", "B200"]))
def test_no_product_beats_the_data_sheet(rows, columns, depth, name):
    card = cards.find(name)
    for precision, tflops in (("fp32", card.speeds.fp32), ("half", card.speeds.fp16)):
        kernel = products.product(rows, columns, depth, 1, 0, precision)
        seconds = roofline.seconds(kernel, card, card.speeds, roofline.FITTED)
        assert seconds > 2 * rows * columns * depth / (tflops * 1e12)
