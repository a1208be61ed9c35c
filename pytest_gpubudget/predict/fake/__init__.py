"""Tensors without data, for a model that is larger than the machine.

They are ordinary CPU tensors, so modules, optimizers and libraries treat them as usual. Their
memory is address space that nothing touches: operators on them work out shapes and do no more.
Small constants and whole numbers keep their values, since counters, masks and loaders need them.
"""

from pytest_gpubudget.predict.fake.compiling import stands_in_for_compiled_code
from pytest_gpubudget.predict.fake.mode import NoData
from pytest_gpubudget.predict.fake.storages import lacks_data

__all__ = ["NoData", "lacks_data", "stands_in_for_compiled_code"]
