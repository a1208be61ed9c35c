"""Peaks that depend on the timing of threads."""

import pytest

PREFETCHING = """
    import threading

    @pytest.mark.gpu_budget(work=None, gpu_slowdown=None)
    def test_it(profiler):
        batches, model = [], nn.Linear(2**18, 1).to(profiler.device)

        def fetch():
            for _ in range(int(knob("AHEAD", 1))):
                batches.append(torch.ones(4, 2**18).to(profiler.device))

        with profiler.measure():
            thread = threading.Thread(target=fetch)
            (thread.start(), thread.join()) if knob("THREAD", 1) else fetch()
            kept = mib(knob("KEPT", 0), profiler.device)
            model(batches[0]).sum().backward()
"""
POOL = """
    import threading
    from concurrent.futures import ThreadPoolExecutor

    @pytest.mark.gpu_budget(work=None, gpu_slowdown=None)
    def test_it(profiler):
        at_once = int(knob("AT_ONCE", 1))
        together = threading.Barrier(at_once, timeout=60)
        model = nn.Linear(1, int(2**10 * knob("MIB", 4))).to(profiler.device)

        def answer(_):
            output = model(torch.ones(2**8, 1, device=profiler.device))
            together.wait()

        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(answer, range(3)))
"""
CASES = {
    "further ahead": (PREFETCHING, {}, {"AHEAD": 4}, "inconclusive"),
    "further ahead, and more beside it": (PREFETCHING, {}, {"AHEAD": 4, "KEPT": 8}, "fail"),
    "a new thread": (PREFETCHING, {"THREAD": 0}, {"AHEAD": 4}, "fail"),
    "more at once": (POOL, {}, {"AT_ONCE": 3}, "inconclusive"),
    "one that needs more": (POOL, {}, {"MIB": 8}, "fail"),
    "more at once that each need more": (POOL, {}, {"AT_ONCE": 3, "MIB": 8}, "fail"),
}


@pytest.mark.parametrize("gpu", [None, "none"], ids=["predicted", "CPU bytes"])
@pytest.mark.parametrize(("code", "then", "now", "verdict"), CASES.values(), ids=CASES)
def test_growth_fails_unless_their_timing_explains_it(predicting, gpu, code, then, now, verdict):
    predicting.gpu = gpu
    predicting.write(code)
    predicting.update(**then).assert_outcomes(passed=1)
    check = predicting.check(**now).tests["test_it"].by_kind["memory"]
    assert (check["verdict"], check["change"] > 0.2) == (verdict, True)
