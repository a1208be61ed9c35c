"""A machine with NVIDIA cards that exists only in software. README.md has the details.

with Machine.create(tmp_path, cards=2, kernel_us=1000) as machine:
    subprocess.run([sys.executable, "train.py"], env=os.environ | machine.environment())
"""

from .compiling import CUDA_LIBRARY, NVML_LIBRARY, Unavailable
from .machine import MIB, NOT_AVAILABLE, SELF, Context, Gpu, Machine, current, device_assert

__all__ = [
    "CUDA_LIBRARY",
    "MIB",
    "NOT_AVAILABLE",
    "NVML_LIBRARY",
    "SELF",
    "Context",
    "Gpu",
    "Machine",
    "Unavailable",
    "current",
    "device_assert",
]
