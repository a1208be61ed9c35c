"""The model of the caching allocator, and the settings that tune it."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget.model import cards
from pytest_gpubudget.model.errors import SettingError
from pytest_gpubudget.predict import tuning
from pytest_gpubudget.predict.allocator import Allocator

MIB = 2**20


def allocator(settings="", capacity_mib=math.inf):
    return Allocator(tuning.parse(settings), capacity_mib * MIB)


def cached(model, *sizes_mib):
    for block in [model.allocate(size * MIB) for size in sizes_mib]:
        model.free(block)
    return model


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (513, 1024, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # A remainder of 1 MiB is not split off.
        (11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
    ],
)
def test_a_first_request(size, allocated, reserved):
    model = allocator()
    model.allocate(size)
    assert (model.allocated, model.reserved) == (allocated, reserved)


def test_the_smallest_block_that_fits_is_taken():
    model = cached(allocator(), 40, 20, 30)
    for size in (25, 40, 20):
        model.allocate(size * MIB)
    assert model.reserved == 90 * MIB


def test_neighbours_merge_within_a_segment_only():
    assert cached(cached(cached(allocator(), 40), 15, 15), 40).reserved == 40 * MIB
    assert cached(cached(allocator(), 20, 20), 40).reserved == 80 * MIB


def test_pools_and_streams_share_nothing():
    model = cached(allocator(), 20)
    model.allocate(512)
    model.allocate(20 * MIB, stream=1)
    assert model.reserved == 42 * MIB


def test_a_block_of_two_streams_is_free_after_a_synchronisation():
    model = allocator()
    block = model.allocate(20 * MIB)
    block.is_shared = True
    model.free(block)
    assert (model.allocated, cached(model, 20).reserved) == (0, 40 * MIB)
    model.synchronize()
    assert cached(model, 20, 20).reserved == 40 * MIB


def test_empty_cache_keeps_a_segment_that_is_partly_used():
    model = cached(allocator(), 40, 60)
    model.allocate(2 * MIB)
    assert model.fragmentation() == 0.38
    model.empty_cache()
    assert model.reserved == 40 * MIB


def test_a_full_card_empties_the_cache_and_retries():
    model = cached(cached(allocator(capacity_mib=100), 30, 30), 50)
    assert (model.reserved, model.retries) == (50 * MIB, 1)


@pytest.mark.parametrize(
    ("settings", "first", "then", "allocated", "reserved"),
    [
        ("", [100], 30, 30, 100),
        ("max_split_size_mb:64", [100], 30, 30, 130),
        ("max_split_size_mb:64", [100], 90, 100, 100),
        ("max_split_size_mb:64", [100], 70, 70, 170),
        ("expandable_segments:True", [30, 30], 60, 60, 60),
        ("expandable_segments:True", [30], 50, 50, 60),
        ("roundup_power2_divisions:4", [], 33, 40, 40),
        ("roundup_power2_divisions:[16:2,>:4]", [], 17, 24, 24),
        ("large_segment_size_mb:64", [], 2, 2, 64),
    ],
)
def test_settings(settings, first, then, allocated, reserved):
    model = cached(allocator(settings), *first)
    model.allocate(then * MIB)
    assert (model.allocated, model.reserved) == (allocated * MIB, reserved * MIB)


sizes = st.integers(1, 2 * MIB) | st.integers(1, 90 * MIB)
requests = st.tuples(st.just("allocate"), sizes, st.integers(0, 1))
others = st.tuples(st.sampled_from(["free", "free", "empty"]), st.integers(0, 99), st.just(0))
SETTINGS = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:32",
    "expandable_segments:True,max_split_size_mb:32",
    "roundup_power2_divisions:8,garbage_collection_threshold:0.5,per_process_memory_fraction:0.9",
]


@pytest.mark.parametrize("settings", SETTINGS)
@given(st.lists(requests | others, min_size=20, max_size=80), st.sampled_from([150, math.inf]))
def test_blocks_never_overlap_and_all_memory_comes_back(settings, events, capacity_mib):
    model, live = allocator(settings, capacity_mib), []
    mark = model.watermark()
    for action, number, stream in events:
        if action == "allocate":
            live.append(model.allocate(number, stream))
            assert live[-1].size >= number
        elif action == "empty":
            model.empty_cache()
        elif live:
            model.free(live.pop(number % len(live)))
        assert sum(block.size for block in live) == model.allocated <= model.reserved
        assert mark.allocated >= model.allocated and mark.reserved >= model.reserved
        spans = sorted((block.address, block.address + block.size) for block in live)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    for block in live:
        model.free(block)
    model.empty_cache()
    assert (model.allocated, model.reserved) == (0, 0)


def test_the_cuda_variable_beats_the_general_one():
    general = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    assert tuning.from_environment(general).expandable
    assert not tuning.from_environment(general | {"PYTORCH_CUDA_ALLOC_CONF": ""}).expandable


@pytest.mark.parametrize(
    "text", ["expandable_segments:true", "max_split_size_mb:15", "max_split:64", "backend", ":"]
)
def test_a_setting_that_torch_would_refuse_is_named(text):
    with pytest.raises(SettingError, match="PYTORCH_ALLOC_CONF: "):
        tuning.from_environment({"PYTORCH_ALLOC_CONF": text})


words = st.sampled_from([*(text.partition(":")[0] for text in SETTINGS), *"[]:,>", "16", "-1", "0"])


@given(st.lists(words | st.text(max_size=3), max_size=10).map("".join))
def test_any_text_is_refused_or_gives_a_working_allocator(text):
    try:
        model = allocator(text)
    except SettingError:
        return
    assert model.allocate(3 * MIB + 1).size > 3 * MIB


@pytest.mark.parametrize(
    ("card", "config", "size"),
    [("A100", "", 8_519_680), ("H100", "", 32 * MIB), ("T4", ":4096:8", 32 * MIB)],
)
def test_cublas_workspace(card, config, size):
    environ = {"CUBLAS_WORKSPACE_CONFIG": config}
    assert tuning.cublas_workspace_bytes(cards.find(card), environ) == size


@pytest.mark.parametrize(("release", "taken"), [((2, 11), 1), ((2, 13), 0)])
def test_which_of_two_equal_segments_is_taken_depends_on_the_release(release, taken, monkeypatch):
    monkeypatch.setattr("pytest_gpubudget.predict.allocator.RELEASE", release)
    model = Allocator(tuning.Tuning())
    blocks = [model.allocate(20 * MIB) for _ in range(2)]
    for block in blocks:
        model.free(block)
    assert model.allocate(20 * MIB) is blocks[taken]
