"""A GPU that is full, lost, or of no use from the start."""

import pytest


def test_out_of_memory_in_any_form_and_then_a_clean_start(suite, gpu):
    suite.ini("gpubudget_rerun = false")
    suite.write("""
        import unittest
        pytestmark = pytest.mark.gpu_budget(mb=100)
        def fill():
            held, size = [], 2**14
            while size >= 2:
                try: held.append(torch.empty(size * 2**20, dtype=torch.uint8, device="cuda"))
                except torch.OutOfMemoryError: size //= 2
            return held

        def test_allocator():
            held = mib(64, "cuda")
            mib(2**22, "cuda")
        class TestCase(unittest.TestCase):
            def test_unittest(self):
                held = mib(12, "cuda")
                mib(2**22, "cuda")
        def test_cublas():
            square, held = torch.ones(8, 8, device="cuda"), fill()
            square @ square
        def test_cudnn():
            layer, batch = nn.Conv2d(4, 4, 3).cuda(), torch.ones(1, 4, 8, 8, device="cuda")
            held = fill()
            layer(batch)
        def test_host():
            held = mib(2, "cuda")
            torch.empty(2**50)
        def test_other_error(): torch.ones(2, 3, device="cuda") + torch.ones(4, device="cuda")
        def test_next():
            assert torch.cuda.memory_allocated() < 2**20
            mib(16, "cuda")
    """)
    tests = suite.check(device="cuda", fresh=True).tests
    said = {name: test.checks[0]["message"] for name, test in tests.items() if test.checks}
    assert "while it held 64.0 MiB; its budget is 100.0 MiB" in said["test_allocator"]
    assert "At test_it.py:" in said["test_allocator"]
    assert "while it held 12.0 MiB" in said["TestCase::test_unittest"]
    for library in ("test_cublas", "test_cudnn"):
        assert said[library].startswith("GPU budget exceeded: out of memory")
    assert "CUBLAS_STATUS" in said["test_cublas"]
    assert said["test_host"].startswith("The host ran out of memory, not a GPU")
    assert "test_other_error" not in said and tests["test_other_error"].outcome == "failed"
    assert (tests["test_next"].outcome, tests["test_next"].peak) == ("passed", 16)


def test_the_largest_batch_that_fits_the_card(suite, virtual_gpu):
    virtual_gpu(total_bytes=2**30, context_bytes=500 * 2**20)
    suite.ini("gpubudget_rerun = false")
    suite.write("""
        def test_it(profiler):
            def build(size):
                def step():
                    held = mib(2 * size, "cuda")
                    if size > 250: torch.cuda.current_blas_handle()  # There is no room for it.
                return step
            assert profiler.largest_batch(build) == 250
    """)
    suite.check(device="cuda", fresh=True).assert_outcomes(passed=1)


ASSERTS = """
    def bad_kernel():
        if "VIRTUAL_GPU" in os.environ:
            import virtual_gpu
            virtual_gpu.device_assert()
        else:
            torch.ones(4, device="cuda")[torch.tensor([9], device="cuda")]

    @pytest.mark.gpu_budget(mb=100)
    def test_before(): mib(16, "cuda")
    {culprit}
    @pytest.mark.gpu_budget(mb=100)
    def test_after(): mib(16, "cuda")
    def test_on_the_host(): pass
"""
CULPRITS = {
    "waits": """
    @pytest.mark.gpu_budget(mb=100)
    def test_culprit():
        held = mib(16, "cuda") + 1
        bad_kernel()
        held.sum().item()
    """,
    "in a step": """
    def test_culprit(profiler):
        calls = []
        def step():
            calls.append(loss := torch.ones((), device="cuda"))
            if len(calls) == 6: bad_kernel()
            return loss
        profiler(step, steps=20)
    """,
    "never waits": """
    @pytest.mark.gpu_budget(mb=100)
    def test_culprit():
        optimizer = torch.optim.SGD([torch.ones(1, device="cuda", requires_grad=True)])
        for _ in range(10): optimizer.step()
        bad_kernel()
    """,
    "has no budget": """
    def test_culprit():
        mib(16, "cuda")
        bad_kernel()
    """,
}


@pytest.mark.parametrize("how", CULPRITS)
def test_a_device_side_assert_fails_its_test_and_keeps_the_results(suite, gpu, how):
    suite.ini("gpubudget_rerun = false")
    suite.write(ASSERTS.format(culprit=CULPRITS[how]))
    result = suite.update(device="cuda", fresh=True)
    assert result.ret == 1 and "INTERNALERROR" not in result.text
    if how == "has no budget":
        result.assert_outcomes(passed=3, errors=1)
    else:
        result.assert_outcomes(passed=2, failed=1, errors=1)
        assert "device-side assert" in result.tests["test_culprit"].reason
    assert "unusable since test_it.py::test_culprit" in result.tests["test_after"].reason
    (stored,) = suite.baselines().values()
    assert b"test_before" in stored and b"test_culprit" not in stored


BUDGETED = """
    @pytest.mark.gpu_budget(mb=100, rerun=False)
    def test_it(gpubudget_device): mib(1, gpubudget_device)
"""


@pytest.mark.parametrize(
    ("knobs", "variables", "args", "cause"),
    [
        ({"driver_too_old": True}, {}, (), "driver on your system is too old"),
        ({"driver_too_old": True}, {}, ("-n2",), "driver on your system is too old"),
        ({"driver_too_old": True}, {}, ("--gpu-budget-redirect-cuda",), "too old"),
        ({}, {"CUDA_VISIBLE_DEVICES": "3"}, (), "CUDA_VISIBLE_DEVICES is '3'"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_a_usage_error(
    suite, virtual_gpu, knobs, variables, args, cause
):
    virtual_gpu(**knobs)
    suite.write(BUDGETED)
    result = suite.check(*args, device="auto", fresh=True, **variables)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "has a GPU (NVIDIA H100" in result.text and cause in result.text
    assert "--gpu-budget-device=cpu" in result.text


def test_doing_without_the_gpu_on_purpose_is_no_error(suite, virtual_gpu):
    virtual_gpu(driver_too_old=True)
    suite.write(BUDGETED)
    assert suite.check(device="cpu", fresh=True).ret == 0
    assert suite.check(device="auto", fresh=True, CUDA_VISIBLE_DEVICES="").ret == 0
    assert suite.run(device="auto", fresh=True).ret == 0
