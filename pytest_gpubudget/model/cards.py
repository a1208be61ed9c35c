"""The cards that memory and time can be predicted for."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pytest_gpubudget.model.errors import SettingError
from pytest_gpubudget.model.units import MIB, parse_size

_EXAMPLE = "A30: memory=23.5 GiB, capability=8.0, multiprocessors=56"
_KEYS = ("memory", "capability", "multiprocessors", "context", "cache")
#: The keys of a card's speeds, with the unit that each may be written with.
_UNITS = {
    **dict.fromkeys(("fp32", "tf32", "fp16"), "TFLOPS"),
    **dict.fromkeys(("bandwidth", "bus", "link"), "GB/s"),
    "launch": "us",
}
_NOISE = re.compile(r"nvidia|geforce|tesla|gpu|rtx|pci[\W_]?e|sxm[2-5]?|hbm[23]e?|[\W_]")


@dataclass(frozen=True)
class Speeds:
    """From a data sheet: TFLOPS without sparsity, summed in float32, and GB/s in one direction."""

    fp32: float
    #: On the tensor cores; None if they do not take this precision.
    tf32: float | None
    fp16: float | None
    #: To the host, and to another card.
    bus: float = 32
    link: float | None = None
    #: Its power limit keeps it far below the clock of the data sheet.
    is_throttled: bool = False
    #: What the host takes to launch a simple operator, if that was measured.
    launch_us: float | None = None


@dataclass(frozen=True)
class Card:
    name: str
    #: What CUDA reports as the total, which is less than what is on the box.
    memory_bytes: int
    capability: tuple[int, int]
    multiprocessors: int = 108
    #: The CUDA context lies outside the allocator. Unless it was measured, its size is assumed.
    context_bytes: int = 400 * MIB
    #: The level 2 cache and the memory's bandwidth. Code may choose its kernels by them.
    cache_bytes: int = 6 * MIB
    gb_per_s: int = 900
    #: Without them, no time is predicted.
    speeds: Speeds | None = None

    @property
    def threads_per_multiprocessor(self) -> int:
        if self.capability == (7, 5):
            return 1024
        return 2048 if self.capability < (8, 6) or self.capability[0] in (9, 10) else 1536


#: Measured on an H100, once cuBLAS and cuDNN have run.
_HOPPERS_CONTEXT = 758 * MIB
#: With the gigabytes that each is sold with. A name without them means the first that matches.
_KNOWN = (
    (Card("T4", 15095 * MIB, (7, 5), 40, cache_bytes=4 * MIB, gb_per_s=320), 16),
    (Card("V100-16GB", 16144 * MIB, (7, 0), 80), 16),
    (Card("V100-32GB", 32494 * MIB, (7, 0), 80), 32),
    (Card("A10", 22592 * MIB, (8, 6), 72, gb_per_s=600), 24),
    (Card("A10G", 22516 * MIB, (8, 6), 80, gb_per_s=600), 24),
    (Card("A40", 45404 * MIB, (8, 6), 84, gb_per_s=696), 48),
    (Card("A6000", 48670 * MIB, (8, 6), 84, gb_per_s=768), 48),
    (Card("L4", 22478 * MIB, (8, 9), 58, cache_bytes=48 * MIB, gb_per_s=300), 24),
    (Card("L40S", 45455 * MIB, (8, 9), 142, cache_bytes=96 * MIB, gb_per_s=864), 48),
    (Card("A100-40GB", 40326 * MIB, (8, 0), 108, cache_bytes=40 * MIB, gb_per_s=1555), 40),
    (Card("A100-80GB", 81038 * MIB, (8, 0), 108, cache_bytes=40 * MIB, gb_per_s=2039), 80),
    (Card("H100", 81008 * MIB, (9, 0), 132, _HOPPERS_CONTEXT, 50 * MIB, 3350), 80),
    (Card("H100 PCIe", 81008 * MIB, (9, 0), 114, _HOPPERS_CONTEXT, 50 * MIB, 2000), 80),
    (Card("H100 NVL", 95330 * MIB, (9, 0), 132, _HOPPERS_CONTEXT, 50 * MIB, 3900), 94),
    (Card("H200", 143156 * MIB, (9, 0), 132, _HOPPERS_CONTEXT, 60 * MIB, 4800), 141),
    (Card("B200", 182630 * MIB, (10, 0), 148, cache_bytes=126 * MIB, gb_per_s=8000), 180),
    (Card("RTX 3050 Ti", 3902 * MIB, (8, 6), 20, cache_bytes=2 * MIB, gb_per_s=192), 4),
    (Card("RTX 3060", 12042 * MIB, (8, 6), 28, cache_bytes=3 * MIB, gb_per_s=360), 12),
    (Card("RTX 3090", 24252 * MIB, (8, 6), 82, gb_per_s=936), 24),
    (Card("RTX 4080", 16077 * MIB, (8, 9), 76, cache_bytes=64 * MIB, gb_per_s=717), 16),
    (Card("RTX 4090", 24210 * MIB, (8, 9), 128, cache_bytes=72 * MIB, gb_per_s=1008), 24),
    (Card("RTX 5090", 32117 * MIB, (12, 0), 170, cache_bytes=96 * MIB, gb_per_s=1792), 32),
)
_SPEEDS = {
    "T4": Speeds(8.1, None, 65, bus=16, is_throttled=True),
    "V100": Speeds(15.7, None, 125, bus=16, link=150),
    "A10": Speeds(31.2, 62.5, 125, is_throttled=True),
    "A10G": Speeds(35, 35, 70),
    "A40": Speeds(37.4, 74.8, 149.7),
    "A6000": Speeds(38.7, 77.4, 154.8),
    "L4": Speeds(30.3, 60, 121, is_throttled=True),
    "L40S": Speeds(91.6, 183, 362),
    "A100": Speeds(19.5, 156, 312, link=300),
    "H100": Speeds(67, 495, 989, bus=64, link=450),
    "H100 PCIe": Speeds(51, 378, 756, bus=64),
    "H100 NVL": Speeds(60, 418, 835, bus=64, link=300),
    "H200": Speeds(67, 495, 989, bus=64, link=450),
    "B200": Speeds(75, 1100, 2250, bus=64, link=900),
    "RTX 3050 Ti": Speeds(8.7, 8.7, 17.4, bus=16),
    "RTX 3060": Speeds(12.7, 12.7, 25.5),
    "RTX 3090": Speeds(35.6, 35.6, 71),
    "RTX 4080": Speeds(48.7, 48.7, 97.5),
    "RTX 4090": Speeds(82.6, 82.6, 165.2),
    "RTX 5090": Speeds(104.8, 104.8, 209.5, bus=64),
}
DEFAULT = "A100"


def find(name: str, own: Sequence[Card] = ()) -> Card:
    """The card of this name, in any spelling. The user's own come first."""
    wanted = _plain(name)
    for card in own:
        if _plain(card.name) == wanted:
            return card
    for card, gigabytes in _KNOWN:
        model = _plain(card.name.partition("-")[0])
        # The 3050 Ti is made only for laptops. Other laptop cards are smaller than their namesakes.
        model += "(laptop)?" if model == "3050ti" else ""
        if re.fullmatch(rf"{model}({gigabytes}(g|gb|gib)?)?", wanted):
            return replace(card, speeds=_SPEEDS[card.name.partition("-")[0]])
    names = ", ".join([card.name for card, _ in _KNOWN] + [card.name for card in own])
    raise SettingError(
        f"unknown card {name!r} (known: {names}; or none). Define your own in the ini option "
        f"gpubudget_cards, as in {_EXAMPLE!r}"
    )


def parse_definitions(lines: Iterable[str]) -> list[Card]:
    cards: list[Card] = []
    for line in lines:
        try:
            card = _parse_definition(line)
            if any(_plain(card.name) == _plain(other.name) for other in cards):
                raise SettingError("a card of this name is already defined")
        except ValueError as error:
            raise SettingError(f"{line!r}: {error}; a line reads {_EXAMPLE!r}") from None
        cards.append(card)
    return cards


def definition_of(card: Card) -> str:
    """Its line for gpubudget_cards."""
    major, minor = card.capability
    parts = [
        f"memory={card.memory_bytes // MIB} MiB, capability={major}.{minor}",
        f"multiprocessors={card.multiprocessors}, cache={card.cache_bytes / MIB:g} MiB",
    ]
    if card.context_bytes != Card.context_bytes:
        parts.append(f"context={card.context_bytes // MIB} MiB")
    if speeds := card.speeds:
        figures = (speeds.fp32, speeds.tf32, speeds.fp16, card.gb_per_s, speeds.bus, speeds.link)
        named = zip(_UNITS, (*figures, speeds.launch_us), strict=True)
        parts += [f"{key}={round(figure, 3):g}" for key, figure in named if figure]
    return f"{card.name.replace(':', ' ')}: {', '.join(parts)}"


def _parse_definition(line: str) -> Card:
    name, colon, rest = (part.strip() for part in line.partition(":"))
    if not colon or not re.search("[a-z0-9]", _plain(name)) or _plain(name) in ("none", "off"):
        raise SettingError("it lacks a name")
    given: dict[str, str] = {}
    for part in filter(str.strip, rest.split(",")):
        key, _, value = (text.strip().lower() for text in part.partition("="))
        if key not in (*_KEYS, *_UNITS) or key in given:
            raise SettingError(f"{key!r} is {'repeated' if key in given else 'not a known key'}")
        given[key] = value
    if missing := [key for key in ("memory", "capability") if key not in given]:
        raise SettingError(f"it lacks {missing[0]}")
    version = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])", given["capability"])
    if version is None or int(version[1]) < 5:
        raise SettingError("capability should be a number such as 8.9")
    count = given.get("multiprocessors", str(Card.multiprocessors))
    if not re.fullmatch("[1-9][0-9]{0,4}", count):
        raise SettingError("multiprocessors should be a whole number above zero")
    memory = parse_size(given["memory"])
    context = parse_size(given["context"]) if "context" in given else Card.context_bytes
    if memory <= context:
        raise SettingError("memory should be larger than the CUDA context")
    card = Card(name, memory, (int(version[1]), int(version[2])), int(count), context)
    if "cache" in given:
        card = replace(card, cache_bytes=parse_size(given["cache"]))
    figures = {key: _speed(key, given[key]) for key in _UNITS if key in given}
    return _with_speeds(card, figures) if figures else card


def _speed(key: str, text: str) -> float:
    number = re.fullmatch(rf"([0-9]{{1,6}}(?:\.[0-9]+)?)\s*(?:{_UNITS[key].lower()})?", text)
    if number is None or float(number[1]) < (1 if key == "bandwidth" else 1e-3):
        raise SettingError(f"{key} should be a number of {_UNITS[key]} above zero")
    return float(number[1])


def needed_speeds(card: Card) -> list[str]:
    """From Volta on a card has tensor cores, and a time without their figures would be far off."""
    needed = ["fp32", "bandwidth"]
    return needed + ["fp16"] * (card.capability >= (7, 0)) + ["tf32"] * (card.capability >= (8, 0))


def _with_speeds(card: Card, figures: dict[str, float]) -> Card:
    if missing := [key for key in needed_speeds(card) if key not in figures]:
        raise SettingError(f"to predict time, it also needs {' and '.join(missing)}")
    speeds = Speeds(
        figures["fp32"],
        figures.get("tf32"),
        figures.get("fp16"),
        figures.get("bus", Speeds.bus),
        figures.get("link"),
        launch_us=figures.get("launch"),
    )
    return replace(card, gb_per_s=round(figures["bandwidth"]), speeds=speeds)


def _plain(name: str) -> str:
    """Only of the H100 is the PCIe card another one."""
    plain = _NOISE.sub("", name.lower())
    return plain.replace("h100", "h100p") if re.search(r"pci[\W_]?e", name.lower()) else plain
