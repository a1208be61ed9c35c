import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget.model import units
from pytest_gpubudget.model.errors import SettingError
from pytest_gpubudget.model.units import MIB, Margin

PARSERS = [units.parse_size, units.parse_share, units.parse_margin, units.parse_duration]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (325, 325 * MIB),
        (0.5, MIB // 2),
        ("325", 325 * MIB),
        ("1.5 GiB", 1536 * MIB),
        ("512mb", 512 * MIB),
        (" 2G ", 2048 * MIB),
        ("4Gi", 4096 * MIB),
        ("16\N{NO-BREAK SPACE}MiB", 16 * MIB),
        ("1_024 KB", MIB),
        (".5gb", 512 * MIB),
        ("100 bytes", 100),
    ],
)
def test_sizes(text, expected):
    assert units.parse_size(text) == expected


def test_shares_margins_and_durations():
    assert units.parse_share("20 %") == pytest.approx(0.2)
    assert units.parse_margin("20%").of(100) == pytest.approx(20)
    assert units.parse_margin("16 MiB") == Margin(size_bytes=16 * MIB)
    assert units.parse_margin(0) == Margin()
    assert units.parse_duration(50) == pytest.approx(0.05)
    assert units.parse_duration("1.5s") == 1.5
    assert units.parse_duration("250 \N{MICRO SIGN}s") == pytest.approx(250e-6)


@pytest.mark.parametrize(
    "bad", [True, None, [], "", "big", "-1", "nan", float("inf"), "1e999", "3%"]
)
def test_bad_sizes_are_refused(bad):
    with pytest.raises(SettingError, match="expected"):
        units.parse_size(bad)


@pytest.mark.parametrize("parse", [units.parse_share, units.parse_margin])
@pytest.mark.parametrize("bare", [0.2, 20, "20"])
def test_a_bare_number_is_not_guessed_to_be_a_share(parse, bare):
    with pytest.raises(SettingError, match="percentage"):
        parse(bare)


@pytest.mark.parametrize("text", ["1,5 GiB", "1,024 MiB"])
def test_a_comma_is_ambiguous(text):
    with pytest.raises(SettingError, match="comma"):
        units.parse_size(text)


@given(st.integers(0, 10**6), st.sampled_from("kmgt"), st.sampled_from(["b", "iB"]), st.booleans())
def test_any_spelling_gives_the_same_size(amount, prefix, suffix, shout):
    text = f"{amount} {prefix}{suffix}"
    expected = amount * 1024 ** ("kmgt".index(prefix) + 1)
    assert units.parse_size(text.upper().replace(" ", "") if shout else text) == expected


@given(st.sampled_from(PARSERS), st.text("0123456789.,e+-_% mMgiBs\n") | st.floats() | st.text())
def test_anything_is_either_read_or_refused(parse, value):
    try:
        parsed = parse(value)
    except SettingError as error:
        assert repr(value) in str(error)
    else:
        assert 0 <= (parsed.of(1) if isinstance(parsed, Margin) else parsed) < float("inf")


@given(st.integers(1, 2**45))
def test_a_written_size_reads_back(size):
    assert units.parse_size(units.format_size(size)) == pytest.approx(size, rel=0.5, abs=0)
