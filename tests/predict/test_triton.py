"""Triton's kernels on the predicted GPU. torch's build for CPUs comes without Triton."""

import pytest

from pytest_gpubudget.tracking.compiled import COMPILES_UNDER_MODE

pytest.importorskip("triton")


def test_a_triton_kernel_is_interpreted(predicting):
    predicting.write("""
        import triton, triton.language as tl

        @triton.autotune([triton.Config({"WIDTH": 8}), triton.Config({"WIDTH": 16})], key=[])
        @triton.jit
        def row_sums(source, target, WIDTH: tl.constexpr):
            row, columns = tl.program_id(0), tl.arange(0, WIDTH)
            values = tl.load(source + 8 * row + columns, columns < 8, other=0)
            tl.store(target + row, tl.sum(values))

        def sums(rows):
            source = torch.arange(rows * 8.0, device="cuda")
            row_sums[(rows,)](source, target := source.new_empty(rows))
            return target

        @pytest.mark.gpu_budget(mb=100)
        def test_values(): assert sums(2).tolist() == [28, 92]
        @pytest.mark.gpu_budget(mb=200, fake=True)
        def test_without_data(): sums(3 * 2**20)
    """)
    result = predicting.check(fresh=True)
    assert result.ret == 0 and result.tests["test_without_data"].peak == 9 * 12


def test_kernels_compute_what_torch_does_also_in_bfloat16(predicting):
    predicting.write("""
        import triton, triton.language as tl

        @triton.jit
        def compute(square, out, factor, rows, N: tl.constexpr):
            at = tl.arange(0, N)
            matrix = tl.load(square + at[:, None] * N + at[None, :])
            row = tl.load(square + at, mask=at < 8, other=-1.5)
            tl.store(out + at, tl.sum(matrix, 1))
            tl.store(out + N + at, tl.cumsum(row, 0))
            tl.store(out + 2 * N + at, tl.max(tl.dot(matrix, matrix), 0))
            tl.store(out + 3 * N + at, tl.where(row > 0, -row, row * factor.to(row.dtype)))
            tl.store(out + 4 * N + at, tl.argmax(matrix, 1).to(tl.bfloat16) - row)
            for _ in range(rows):
                tl.atomic_add(out + 5 * N + at // 2, row)

        @triton.jit
        def assembly(out):
            one = tl.load(out)
            tl.store(out, tl.inline_asm_elementwise("", "=r,r", [one], tl.float32, True, 1))

        @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
        @pytest.mark.gpu_budget
        def test_values(dtype):
            matrix = torch.randn(16, 16, device="cuda", dtype=dtype)
            compute[(1,)](matrix, out := matrix.new_zeros(6, 16), 3.0, 2, 16)
            row = torch.cat([matrix[0, :8], matrix.new_full((8,), -1.5)])
            expected = (
                *(matrix.sum(1), row.cumsum(0), (matrix @ matrix).amax(0)),
                *(torch.where(row > 0, -row, row * 3), matrix.argmax(1) - row),
                nn.functional.pad(2 * row.view(8, 2).sum(1), (0, 8)),
            )
            torch.testing.assert_close(out, torch.stack(expected), atol=0.05, rtol=0.02)

        @pytest.mark.gpu_budget
        def test_assembly():
            assembly[(1,)](torch.ones(1, device="cuda"))
    """)
    result = predicting.check(fresh=True)
    result.assert_outcomes(passed=2, failed=1)
    assert "cannot stand in for the Triton kernel assembly (inline_asm" in result.text


@pytest.mark.skipif(not COMPILES_UNDER_MODE, reason="this torch is too old for that")
def test_a_kernel_leaves_a_compiled_graph_whole(predicting):
    predicting.write("""
        import triton, triton.language as tl

        @triton.autotune([triton.Config({"WIDTH": 2**n}) for n in (16, 17)], key=[])
        @triton.jit
        def scale(source, target, count, factor, WIDTH: tl.constexpr):
            at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
            tl.store(target + at, tl.load(source + at, at < count) * factor, at < count)

        def launch(kernel, x):
            grid = lambda meta: (triton.cdiv(x.numel(), meta["WIDTH"]),)
            kernel[grid](x, out := torch.empty_like(x), x.numel(), 3.0)
            return out

        class Function(torch.autograd.Function):
            forward = backward = staticmethod(lambda ctx, x: launch(scale, x.contiguous()))

        @torch.library.triton_op("user::triple", mutates_args=())
        def operator(x: torch.Tensor) -> torch.Tensor:
            return launch(torch.library.wrap_triton(scale), x)

        operator.register_autograd(lambda ctx, gradient: 3 * gradient)

        @pytest.mark.gpu_budget
        def test_it():
            both = lambda x: operator(Function.apply(x + 1)) + 1
            compiled = torch.compile(both, fullgraph=True, dynamic=True)
            for size in (1, 2):
                x = torch.ones(size * 2**17, device="cuda", requires_grad=True)
                compiled(x).sum().backward()
                assert set(compiled(x).tolist()) == {19} and set(x.grad.tolist()) == {9}
    """)
    result = predicting.check(fresh=True)
    result.assert_outcomes(passed=1)
    assert "the Triton kernel scale" in result.text
