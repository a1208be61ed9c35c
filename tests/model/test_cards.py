import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget.model import cards
from pytest_gpubudget.model.errors import SettingError

SPELLINGS = {
    "T4": ["t4", "Tesla T4", " T4\n"],
    "V100-16GB": ["V100", "Tesla V100-SXM2-16GB"],
    "V100-32GB": ["v100_32g", "Tesla V100-PCIE-32GB"],
    "A10": ["a10", "NVIDIA A10"],
    "L4": ["NVIDIA L4", "l4-24gb"],
    "A100-40GB": ["A100", "a100 40 GB", "NVIDIA A100-SXM4-40GB"],
    "A100-80GB": ["A100_80GB", "a100-80", "NVIDIA A100 80GB PCIe"],
    "H100": ["h-100", "NVIDIA H100 80GB HBM3"],
    "H100 PCIe": ["NVIDIA H100 PCIe", "h100-80gb-pci-e"],
    "H100 NVL": ["NVIDIA H100 NVL", "h100nvl 94GB"],
    "H200": ["H200"],
    "B200": ["NVIDIA B200"],
    "A40": ["NVIDIA A40"],
    "A6000": ["NVIDIA RTX A6000"],
    "L40S": ["NVIDIA L40S", "l40s-48gb"],
    "RTX 3060": ["NVIDIA GeForce RTX 3060", "3060 12GB"],
    "RTX 4080": ["4080"],
    "RTX 5090": ["NVIDIA GeForce RTX 5090"],
    "RTX 3050 Ti": ["3050ti", "NVIDIA GeForce RTX 3050 Ti Laptop GPU"],
    "RTX 3090": ["3090", "rtx-3090"],
    "RTX 4090": ["RTX4090", "NVIDIA GeForce RTX 4090"],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert {cards.find(spelling).name for spelling in [name, *SPELLINGS[name]]} == {name}


@pytest.mark.parametrize(
    "name", ["", "A1000", "A100-64GB", "L40", "3050", "RTX 3090 Ti", "RTX 4090 Laptop GPU"]
)
def test_another_card_is_not_taken_for_a_known_one(name):
    with pytest.raises(SettingError, match=r"known: T4, .*RTX 4090.*gpubudget_cards"):
        cards.find(name)


def test_a_definition():
    own = cards.parse_definitions(["A100 : Memory = 10 GiB, capability=sm_80, context=1gb,"])
    assert cards.find("nvidia a100", own) == cards.Card("A100", 10 * 2**30, (8, 0), 108, 2**30)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["memory=8 GiB"], "lacks a name"),
        (["X: memory=8 GiB"], "lacks capability"),
        (["X: memory=48, capability=8.9"], "larger than the CUDA context"),
        (["X: memory=8 GiB, capability=ada"], "such as 8.9"),
        (["X: memory=8 GiB, capability=8.9, sms=3"], "'sms' is not a known key"),
        (["X: memory=8 GiB, capability=8.9"] * 2, "already defined"),
    ],
)
def test_a_bad_definition_names_the_cause(lines, cause):
    with pytest.raises(SettingError, match=cause):
        cards.parse_definitions(lines)


@given(st.text(max_size=6), st.text("0123456789.e GiB", max_size=6), st.text("089.", max_size=4))
def test_any_definition_is_refused_or_can_be_found(name, memory, capability):
    try:
        (card,) = cards.parse_definitions([f"{name}: memory={memory}, capability={capability}"])
    except SettingError:
        return
    assert cards.find(name, [card]) is card and card.memory_bytes > card.context_bytes


def test_speeds_are_read_with_or_without_their_units():
    line = "X: memory=8 GiB, capability=8.0, FP32=10.3 TFLOPS, tf32=82, fp16=165, bandwidth=933GB/s"
    (card,) = cards.parse_definitions([f"{line}, link=100, launch=12 us, cache=24 MiB"])
    assert card.speeds == cards.Speeds(10.3, 82, 165, link=100, launch_us=12)
    assert (card.gb_per_s, card.cache_bytes) == (933, 24 * 2**20)


@pytest.mark.parametrize(
    ("speeds", "cause"),
    [
        ("fp32=10, bandwidth=900", "also needs fp16 and tf32"),
        ("fp32=0", "fp32 should be a number of TFLOPS above zero"),
        ("bandwidth=2 TB/s", "bandwidth should be a number of GB/s"),
    ],
)
def test_speeds_that_would_give_a_wrong_time_are_refused(speeds, cause):
    with pytest.raises(SettingError, match=cause):
        cards.parse_definitions([f"X: memory=8 GiB, capability=8.0, {speeds}"])


@pytest.mark.parametrize("name", ["V100", "A100", "H100 PCIe", "RTX 4090"])
def test_a_card_is_read_back_from_its_line(name):
    card = cards.find(name)
    assert cards.parse_definitions([cards.definition_of(card)]) == [card]
