"""Attention on packed sequences, against torch's own on each sequence by itself."""

import pytest

from pytest_gpubudget.tracking.internals import RELEASE

pytestmark = pytest.mark.skipif(RELEASE < (2, 12), reason="varlen_attn has other arguments")

SOURCE = """
    from torch.nn.attention.varlen import AuxRequest, varlen_attn
    attend = nn.functional.scaled_dot_product_attention
    pytestmark = pytest.mark.gpu_budget
    LENGTHS, ENDS = [5, 9, 3], torch.tensor([0, 5, 14, 17])

    def drawn(dtype, shared=4):
        return [torch.randn(17, n, 8).to(dtype).requires_grad_() for n in (4, shared, shared)]

    def one_by_one(parts, left, right):
        results = []
        for each in zip(*(part.float().split(LENGTHS) for part in parts)):
            seen = torch.ones(len(each[0]), len(each[0])).triu(-left).tril(right).bool()
            heads_first = (part.transpose(0, 1) for part in each)
            results.append(attend(*heads_first, seen, enable_gqa=True).transpose(0, 1))
        return torch.cat(results)

    def assert_alike(result, truth, parts):
        above, close = torch.randn_like(truth), {"atol": 0.01, "rtol": 0.01}
        result = result.float().cpu()
        torch.testing.assert_close(result, truth, **close)
        gradients = (torch.autograd.grad(each, parts, above) for each in (result, truth))
        torch.testing.assert_close(*gradients, **close)

    def nested(parts):
        given = {"offsets": ENDS.cuda(), "min_seqlen": 3, "max_seqlen": 9}
        pack = torch.nested.nested_tensor_from_jagged
        return [pack(part.cuda(), **given).transpose(1, 2) for part in parts]

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    @pytest.mark.parametrize("is_causal", [False, True])
    def test_nested(dtype, is_causal):
        parts = drawn(dtype)
        result = attend(*nested(parts), is_causal=is_causal).transpose(1, 2).values()
        assert_alike(result, one_by_one(parts, 99, 0 if is_causal else 99), parts)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_backward_drops_what_forward_did(dtype):
        parts = drawn(dtype)
        result = attend(*nested(parts), dropout_p=0.5).transpose(1, 2).values().float()
        result.sum().backward()
        # The result is linear in the values.
        total = (parts[2].grad.float() * parts[2].float()).sum()
        assert result.sum().item() == pytest.approx(total.item(), abs=0.1)

    @pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 1)])
    def test_varlen(window):
        parts, ends = drawn(torch.float16, shared=2), ENDS.int().cuda()
        result, sums = varlen_attn(
            *(part.cuda() for part in parts), ends, ends, 9, 9,
            window_size=window, enable_gqa=True, return_aux=AuxRequest(lse=True),
        )
        assert_alike(result, one_by_one(parts, *(99 if n < 0 else n for n in window)), parts)
        if window == (-1, -1):
            scores = parts[0][:5, 3].float() @ parts[1][:5, 1].float().T / 8**0.5
            torch.testing.assert_close(sums[3, :5].cpu(), scores.logsumexp(-1))
"""


def test_results_and_gradients_are_those_of_each_sequence_alone(predicting):
    predicting.write(SOURCE)
    result = predicting.check()
    assert {name: test.reason for name, test in result.tests.items() if test.reason} == {}
    result.assert_outcomes(passed=9)
