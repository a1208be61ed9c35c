"""What a failure on memory says about its cause."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget import Profiler
from pytest_gpubudget.gate.trial import merged
from pytest_gpubudget.model.measurement import Measurement, Memory
from pytest_gpubudget.tracking.ledger import Ledger

MIB = 2**20

TRAINING = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.add_module(os.environ.get("NAME", "wide"), nn.Linear(512, 512, bias=False))
            table = torch.ones(int(knob("TABLE", 1)), 1024)
            self.register_buffer("table", table)

        def forward(self, x):
            x = next(self.children())(x)
            if knob("WAVE", 0):
                x = x.sin().sin().sin()
            return x

    @pytest.mark.gpu_budget(mb=knob("MB", 500), rerun=False, work=None)
    def test_it(profiler):
        model = nn.Sequential(Block(), Block()).to(profiler.device)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        batch = torch.ones(int(knob("ROWS", 2048)), 512).to(profiler.device)
        for _ in range(3):
            model(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.fixture(params=["A100", "none"])
def training(request, predicting):
    predicting.gpu = request.param
    predicting.write(TRAINING)
    return predicting


def causes(result, title):
    assert result.ret == 1
    message = next(c["message"] for c in result.tests["test_it"].checks if c["verdict"] == "fail")
    assert message in result.text and len(message.splitlines()) <= 40
    return message.partition(f"{title}\n")[2].partition("\nTry")[0].splitlines()


def test_the_parts_add_up_and_are_what_they_are_called(training):
    (measurement,) = training.check().tests["test_it"].measurements
    composition = measurement["composition"]
    assert sum(composition["categories"].values()) == measurement["memory"]["peak_allocated_bytes"]
    parts = {name: round(size / MIB) for name, size in composition["categories"].items()}
    assert (composition["phase"], parts) == (
        "backward",
        {
            "parameters": 2,
            "gradients": 1,
            "optimizer state": 4,
            "activations": 4,
            "inputs": 4,
            "temporaries": 8,
            "workspace": 16 if training.gpu == "A100" else 0,
        },
    )


def test_a_broken_budget_lists_the_largest_tensors(training):
    first = causes(training.check(MB=1, WAVE=1), "Largest tensors")[0]
    assert "test_it.py:22  x = x.sin().sin().sin()  Sequential.*  activations" in first
    assert "(2048, 512) float32 × 5" in first and "20.0 MiB" in first


def test_growth_names_the_line_whatever_was_moved_or_renamed(training):
    training.update()
    training.write("\n\n" + TRAINING)
    assert training.check(NAME="other").ret == 0
    grown = causes(training.check(NAME="other", WAVE=1), "Largest growth")
    assert "+20.0 MiB  test_it.py:24  x = x.sin().sin().sin()" in grown[0]
    assert not [line for line in grown if "parameters" in line or "optimizer state" in line]


def test_a_moved_tensor_is_followed_back_to_where_it_was_made(training):
    training.update()
    (grown,) = causes(training.check(TABLE=1024), "Largest growth")
    assert "+8.0 MiB  test_it.py:16  table = torch.ones(" in grown


def test_a_larger_batch_grows_by_the_difference(training):
    training.update()
    grown = causes(training.check(ROWS=3072), "Largest growth")
    assert sum(float(line.split()[0]) for line in grown) == pytest.approx(8, abs=0.1)


def test_an_update_adds_the_composition_to_a_baseline_without_one(training):
    training.update()
    ((name, whole),) = training.baselines("memory/*/*").items()
    start, end = whole.index(b'"composition"'), whole.index(b'"peak_allocated_bytes"')
    (training.path / "baselines" / name).write_bytes(whole[:start] + whole[end:])
    assert causes(training.check(WAVE=1), "Largest tensors")
    training.update()
    assert training.baselines("memory/*/*") == {name: whole}


def test_each_of_two_nested_measurements_has_its_own_peak():
    profiler = Profiler("cpu")
    with profiler.measure("outer") as outer:
        torch.zeros(8, MIB, dtype=torch.uint8)
        with profiler.measure("inner") as inner:
            torch.zeros(2, MIB, dtype=torch.uint8)
    assert [r.composition.tensors[0].shape for r in (outer, inner)] == [(8, MIB), (2, MIB)]


def test_on_a_gpu_the_rest_of_the_measured_peak_is_workspace():
    profiler = Profiler("cpu")
    with profiler.measure() as result:
        torch.zeros(MIB, dtype=torch.uint8)
    counted = Measurement("x", Memory(), composition=result.composition)
    parts = merged(
        Measurement("x", Memory(3 * MIB, source="measured")), counted
    ).composition.categories
    assert (parts["inputs"], parts["workspace"]) == (MIB, 2 * MIB)
    assert merged(Measurement("x", Memory(MIB - 1, source="measured")), counted).composition is None


@given(st.lists(st.integers(-20, 50), max_size=60))
def test_the_census_knows_what_was_alive_at_the_peak(events):
    ledger, live, highest = Ledger(), {}, {}
    for key, number in enumerate(events):
        if number > 0:
            live[key] = number
            ledger.enter(key, number, None)
            ledger.mark_peak()
            highest = max(highest, dict(live), key=lambda sizes: sum(sizes.values()))
        elif live:
            ledger.leave(gone := list(live)[number % len(live)])
            del live[gone]
    assert sorted(size for _, size, _ in ledger.at(ledger.phases["forward"])) == sorted(
        highest.values()
    )


def test_a_loaded_checkpoint_has_the_line_that_loaded_it(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(mb=1)
        def test_it(tmp_path):
            torch.save(mib(4), tmp_path / "last.pt")
            saved = torch.load(tmp_path / "last.pt", map_location="cuda")
    """)
    assert "saved = torch.load(" in causes(predicting.check(), "Largest tensors")[0]
