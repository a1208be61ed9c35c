"""Stand-ins for `torch.cuda.CUDAGraph` and `torch.cuda.graph`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from pytest_gpubudget.predict.allocator import Owner
from pytest_gpubudget.predict.composites import autocast
from pytest_gpubudget.predict.composites.recipes import Composites
from pytest_gpubudget.predict.device import presence
from pytest_gpubudget.predict.device.graphs.tape import Tape
from pytest_gpubudget.predict.device.redirector import cannot_stand_in
from pytest_gpubudget.predict.tracer import Tracer

__tracebackhide__ = True

#: torch captures on one stream of its own, unless it is given another.
_CAPTURE_STREAM = -1
#: The one that is under way. A test that raises may leave it open.
CAPTURE = ExitStack()


class _Graph:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tape: Tape | None = None
        self._pool: Owner | None = None

    def capture_begin(self, pool: Owner | None = None, *_: object, **__: object) -> None:
        if self._tape is not None or Tape.current is not None:
            raise RuntimeError("This CUDA graph is captured already, or another is being captured")
        self._tape, self._pool = Tape(), pool or Owner()
        if (tracer := Tracer.at_work()) is not None:
            CAPTURE.enter_context(tracer.allocating_for(self._pool))
        elif (card := presence.shown_card()) is not None:  # A measured step may replay it.
            CAPTURE.enter_context(Composites(card, lambda _: True).installed())
            CAPTURE.enter_context(autocast.as_on_cuda())
        CAPTURE.enter_context(self._tape.recording())

    def capture_end(self) -> None:
        CAPTURE.close()

    def replay(self) -> None:
        if self._tape is None or self._tape is Tape.current:
            raise RuntimeError("A CUDA graph is replayed that has not been captured")
        self._tape.replay()

    def pool(self) -> Owner | None:
        return self._pool

    def instantiate(self, *_: object) -> None:
        """A tape is ready as it is, and all generators are the host's."""

    register_generator_state = enable_debug_mode = instantiate

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.cuda.CUDAGraph

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise cannot_stand_in(f"CUDAGraph.{name}")


class _Capture:
    """It can be entered again, as torch's can."""

    def __init__(
        self, cuda_graph: _Graph, pool: Any = None, stream: Any = None, *_: object, **__: object
    ) -> None:
        self.cuda_graph, self._pool = cuda_graph, pool
        self.capture_stream = stream or torch.cuda.Stream(stream_id=_CAPTURE_STREAM)
        self._entered = ExitStack()

    def __enter__(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._entered.enter_context(self._capturing())

    def __exit__(self, *_: object) -> None:
        self._entered.close()

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        with self.capture_stream:
            self.cuda_graph.capture_begin(self._pool)
            yield
            self.cuda_graph.capture_end()


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name, and what to put there."""
    yield torch.cuda.CUDAGraph, "__new__", lambda *_, **__: _Graph()
    for module in (torch.cuda, torch.cuda.graphs):
        yield module, "graph", _Capture
        yield module, "graph_pool_handle", Owner
        yield module, "is_current_stream_capturing", lambda: Tape.current is not None
