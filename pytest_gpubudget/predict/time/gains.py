"""What each piece of advice would save, by pricing a step's kernels again as they would then be."""

from collections import Counter, defaultdict

from pytest_gpubudget.model.gpu_time import Gain
from pytest_gpubudget.predict.time import products
from pytest_gpubudget.predict.time.kernel import Kernel, has_tf32
from pytest_gpubudget.predict.time.launches import Launch, Launches

#: Under autocast, these still read or write float32.
_STAYS_WIDE = (
    *("softmax", "layer_norm", "group_norm", "rms_norm", "loss", "embedding", "::add", "::sum"),
    *("::pow", "::exp", "::log", "_foreach", "::zero", "::fill"),
)
_ATTENTION_SOFTMAX, _BATCHED = ("aten::_softmax",), ("aten::bmm", "aten::baddbmm")


class Gains:
    """Sums, by kind of advice, the seconds that the card and the host would be spared."""

    def __init__(self, launches: Launches) -> None:
        self._launches = launches
        self._card: defaultdict[str, float] = defaultdict(float)
        self._host: defaultdict[str, float] = defaultdict(float)
        #: By the largest tensor of a launch: the same, if that is the scores of attention.
        self._scores: defaultdict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._makers: defaultdict[tuple[int, int], set[str]] = defaultdict(set)
        #: The elements of the queries or keys behind those scores.
        self._operands: dict[tuple[int, int], int] = {}
        #: By their elements: the card's and the host's seconds for copies.
        self._copies: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        #: By operator of the optimizer: the bytes that it moves.
        self._updates: Counter[str] = Counter()
        self._is_wide = self._is_narrow = False

    def add(self, launch: Launch, phase: str, calls: float) -> None:
        if phase == "optimizer":
            self._add_update(launch, calls)
            return
        seconds, card = self._launches.seconds, self._launches.card
        self._card["channels_last"] += calls * launch.reasons.get("transposes", 0.0)
        for kernel in launch.kernels:
            if kernel.kind == "product" and kernel.precision == "fp32" and launch.largest[2] == 4:
                faster = seconds(kernel._replace(precision="tf32"))
                self._card["tf32"] += calls * (seconds(kernel) - faster) if has_tf32(card) else 0
        self._add_casts(launch, calls)
        self._add_scores(launch, phase, calls)

    def _add_casts(self, launch: Launch, calls: float) -> None:
        seconds, speeds = self._launches.seconds, self._launches.card.speeds
        if launch.largest[2] != 4 or not (speeds and speeds.fp16):
            self._is_narrow |= any(kernel.precision == "half" for kernel in launch.kernels)
            return
        for kernel in launch.kernels:
            narrow = kernel._replace(size_bytes=kernel.size_bytes / 2)
            if kernel.kind in ("product", "fused"):
                self._is_wide, narrow = True, narrow._replace(precision="half")
                # About one operand of each product is cast on its way in, or its result after it.
                cast = Kernel("stream", kernel.size_bytes / 2)
                self._card["autocast"] -= calls * seconds(cast)
                self._host["autocast"] -= calls * self._launches.launch_s
            elif any(name in launch.label for name in _STAYS_WIDE):
                continue
            self._card["autocast"] += calls * (seconds(kernel) - seconds(narrow))

    def _add_scores(self, launch: Launch, phase: str, calls: float) -> None:
        """A fused kernel does the products around a softmax, and never writes out the scores."""
        shape, saved_s = launch.largest[:2], launch.busy_s
        if launch.label in _BATCHED and launch.kernels:
            kernel, again = launch.kernels[-1], 1.25 if phase == "backward" else 1
            rest_bytes = max(0, kernel.size_bytes - shape[0] * launch.largest[2])
            tiles = shape[0] // max(1, shape[1]) / (128 if kernel.precision == "half" else 64)
            card = self._launches.card
            fused = products.attention(
                kernel.flops * again, rest_bytes, kernel.precision, tiles, card
            )
            saved_s -= self._launches.seconds(fused)
            self._operands[shape] = int(rest_bytes) // 2 // launch.largest[2]
        elif launch.label == "aten::clone":  # It takes strided heads, which a product has to copy.
            self._copies[shape[0]][0] += calls * launch.busy_s
            self._copies[shape[0]][1] += calls * launch.host_s
        if launch.label in (*_BATCHED, *_ATTENTION_SOFTMAX):
            self._makers[shape].add("product" if launch.label in _BATCHED else "softmax")
        is_replaced = launch.label.startswith("aten::_softmax")  # By the fused kernel's launch.
        self._scores[shape][0] += calls * saved_s
        self._scores[shape][1] += calls * (launch.host_s - is_replaced * self._launches.launch_s)

    def _add_update(self, launch: Launch, calls: float) -> None:
        name = launch.label.removeprefix("aten::").removeprefix("_foreach_")
        self._updates[name] += int(calls * sum(k.size_bytes * k.repeats for k in launch.kernels))
        self._card["fused_optimizer"] += calls * launch.busy_s
        self._host["fused_optimizer"] += calls * launch.host_s

    def of_a_step(self, steps: int, busy_s: float, host_s: float) -> dict[str, Gain]:
        """The last two are those of a mean step."""
        card, host = self._card.copy(), self._host.copy()
        scores = [shape for shape, makers in self._makers.items() if len(makers) == 2]
        copied = {self._operands.get(shape, 0) for shape in scores} - {size for size, _ in scores}
        spared = [self._scores[shape] for shape in scores] + [self._copies[n] for n in copied]
        for card_s, launching_s in spared:
            card["fused_attention"] += card_s
            host["fused_attention"] += launching_s
        if self._updates["addcdiv_"] and self._updates["lerp_"]:
            # Adam's last operator passes over four tensors of the weights' size; fused, seven do.
            fused = Kernel("stream", self._updates["addcdiv_"] * 7 / 4 / steps)
            card["fused_optimizer"] -= steps * self._launches.seconds(fused)
            host["fused_optimizer"] *= 0.75  # It still walks through five lists.
        else:
            card.pop("fused_optimizer", None)
        if self._is_narrow or not self._is_wide:
            card.pop("autocast", None)
        longer_s = max(busy_s, host_s)
        return {
            kind: Gain(
                round(saved_s / steps, 9),
                round(
                    max(0, longer_s - max(busy_s - saved_s / steps, host_s - host[kind] / steps)), 9
                ),
            )
            for kind, saved_s in card.items()
            if saved_s > 0
        }
