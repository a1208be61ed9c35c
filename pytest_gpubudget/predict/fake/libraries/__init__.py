"""Stand-ins for kernels that only a GPU has, and for the parts of libraries that call them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from pytest_gpubudget.predict.fake.libraries import bitsandbytes, flex_attention, transformers
from pytest_gpubudget.system import after_import

#: By a module's name. Each takes that module.
_ADAPTERS: dict[str, Callable[[Any], AbstractContextManager[None]]] = {
    "bitsandbytes": bitsandbytes.without_paging,
    "torch.nn.attention.flex_attention": flex_attention.as_on_cuda,
    "transformers.modeling_flash_attention_utils": transformers.with_flash_attention,
    "transformers.trainer": transformers.with_unknown_metrics,
}


@contextmanager
def adapted() -> Iterator[None]:
    """Each library is adapted once the user's code has imported it."""

    def adapt(name: str) -> None:
        stack.enter_context(_ADAPTERS[name](sys.modules[name]))

    with ExitStack() as stack:
        for name in _ADAPTERS:
            stack.enter_context(after_import.watching(name, partial(adapt, name)))
        yield
