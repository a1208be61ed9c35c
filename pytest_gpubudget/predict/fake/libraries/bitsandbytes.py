"""bitsandbytes' paged optimizers, whose state is in memory that CUDA itself manages."""

from contextlib import AbstractContextManager
from typing import Any

from pytest_gpubudget.predict.fake.reading.readers import name
from pytest_gpubudget.system.patching import added, patched

PAGED = "a paged optimizer's state, counted although torch's allocator does not hold it"


def without_paging(module: Any) -> AbstractContextManager[None]:
    optimizer = module.optim.optimizer.Optimizer8bit
    make = optimizer.get_state_buffer

    def make_on_the_card(self: Any, *args: Any, **kwargs: Any) -> Any:
        """That is where it stays for as long as there is room."""
        if self.is_paged:
            name(PAGED)
        with patched(self, "is_paged", False):
            return make(self, *args, **kwargs)

    return added(optimizer, "get_state_buffer", make_on_the_card)
