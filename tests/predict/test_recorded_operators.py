"""The prediction against what torch's CUDA build requested on the virtual GPU, to the byte."""

import pytest
import torch
from data.operators import cases, traces

from pytest_gpubudget.tracking.internals import RELEASE

RECORDED = cases.recorded()
#: These are not right, and say so.
NAMED = {
    "sort of 16-bit rows": ["sorting long 16-bit rows"],
    "with weighted logits": ["BinaryCrossEntropyWithLogitsBackward0"],
}
WRONG_IN_BACKWARD = {"renorm": ["aten::renorm"]}

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="only a prediction is checked")


@pytest.fixture
def side():
    with traces.this_side() as predicted:
        yield predicted


def named(rows):
    return sorted({name for row in rows for name in row["named"]})


def test_every_case_is_recorded():
    assert list(RECORDED) == list(cases.CASES)


@pytest.mark.parametrize("name", cases.CASES)
def test_a_case_requests_what_it_did_on_the_virtual_gpu(name, side):
    if cases.RELEASE not in RECORDED[name]:
        pytest.skip(f"nothing is recorded for torch {cases.RELEASE}")
    rows = cases.trace(side, name)
    if name not in NAMED:
        assert cases.summary(rows) == RECORDED[name][cases.RELEASE], rows
    assert named(rows) == (NAMED | WRONG_IN_BACKWARD).get(name, [])


def trace(side, function, *args):
    with side.session():
        traces.take_the_workspaces()
        return traces.run(side, function, args, {})


def test_dropout_requests_its_mask_first(side):
    assert cases.trace(side, "dropout")[0]["trace"][:2] == [512 * 256, 4 * 512 * 256]


def test_a_convolution_copies_an_image_with_gaps(side):
    with side.session():
        rows = traces.run(side, torch.conv2d, (cases.gapped(1, 4, 9, 9), cases.x(2, 4, 1, 1)), {})
    assert rows[0]["trace"][:2] == [4 * 81 * 4, 2 * 81 * 4]
    assert named(rows) == ["cuDNN convolution workspaces"]


@pytest.mark.skipif(RELEASE < (2, 11), reason="cuDNN does not come first")
def test_cudnn_attention_is_named(side):
    with side.session("H100"):
        function, *args = cases.attention(cases.HEADS, dtype=torch.bfloat16)
        rows = traces.run(side, function, args, {})
    assert [row["named"] for row in rows] == [["cuDNN attention workspaces"]] * 2


def scatter_deterministically(source):
    torch.use_deterministic_algorithms(True)
    try:
        return source.index_add(0, cases.ids(4), source)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.linalg.qr(x.detach()), "aten::linalg_qr"),
        (torch.nonzero, "aten::nonzero"),
        (lambda x: x[x > 0], "indexing by a mask"),
        (lambda x: x.prod(1), "ProdBackward1"),
        (lambda x: x.masked_fill(x > 0, x[0, 0]), "MaskedFillBackward1"),
        (scatter_deterministically, "deterministic scattering"),
    ],
)
def test_what_was_not_found_right_is_named(function, name, side):
    assert named(trace(side, function, cases.x(4, 4))) == [name]
