"""transformers: `flash_attention_2` without its package, and the metrics of a `Trainer`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from numbers import Real
from typing import Any

from pytest_gpubudget.predict.fake.libraries import flash_attention
from pytest_gpubudget.predict.fake.reading.unknown import Unknown
from pytest_gpubudget.predict.fake.storages import Storages
from pytest_gpubudget.system.patching import added, patched

__tracebackhide__ = True

_FLASH = "flash_attention_2"


@contextmanager
def with_flash_attention(module: Any) -> Iterator[None]:
    """Only a model that asks for it by name is told that it is there."""
    matrix = getattr(module, "FLASH_ATTENTION_COMPATIBILITY_MATRIX", None)
    if matrix is None or not hasattr(module, "_lazy_imports"):
        yield
        return
    load = module._lazy_imports

    def load_stand_ins(implementation: Any, *args: Any, **kwargs: Any) -> Any:
        if implementation != _FLASH:
            return load(implementation, *args, **kwargs)
        functions = flash_attention.flash_attn_func, flash_attention.flash_attn_varlen_func
        paged = [None] if hasattr(module, "_flash_with_kvcache_fn") else []
        return *functions, *paged, module._pad_input, module._unpad_input

    usual = matrix[2]
    matrix[2] = usual | {"general_availability_check": lambda *_, **__: True}
    module._loaded_implementation = None  # So that it loads its functions anew.
    try:
        with patched(module, "_lazy_imports", load_stand_ins):
            yield
    finally:
        matrix[2], module._loaded_implementation = usual, None


def with_unknown_metrics(module: Any) -> AbstractContextManager[None]:
    """Other libraries make plain numbers of the predictions, which must not pass for results."""
    loop = module.Trainer.evaluation_loop

    @wraps(loop)
    def loop_with_unknown_metrics(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (compute := trainer.compute_metrics) is None or Storages.current is None:
            return loop(trainer, *args, **kwargs)

        def compute_unknowns(*args: Any, **kwargs: Any) -> Any:
            metrics = compute(*args, **kwargs)
            return metrics and {k: Unknown() if _is_a_score(v) else v for k, v in metrics.items()}

        with patched(trainer, "compute_metrics", compute_unknowns):
            return loop(trainer, *args, **kwargs)

    return added(module.Trainer, "evaluation_loop", loop_with_unknown_metrics)


def _is_a_score(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, int)
