"""The plugin's own memory over many steps: the whole process's peak, report included.

python benchmarks/long_run.py    # about a minute
"""

import os
import tempfile
from pathlib import Path

from harness import peak_mib, record_peak, run_gate

TEST = """
import os, pytest, torch

@pytest.mark.gpu_budget(mb=100)
def test_it(profiler):
    weight = torch.ones(8, device=profiler.device, requires_grad=True)
    for _ in profiler.steps(range(int(os.environ["STEPS"]))):
        weight.sin()
"""


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        suite, peaks_mib = Path(folder), []
        (suite / "test_it.py").write_text(TEST)
        record_peak(suite)
        for steps in (10, 100_000):
            report = run_gate(suite, suite, "--gpu-budget", STEPS=steps)
            assert report["status"] == 0 and not report["tests"][0]["warnings"]
            peaks_mib.append(peak_mib(suite))
            print(f"{steps:,} steps: {peaks_mib[-1]:.1f} MiB, {report['seconds']:.0f} s")
    print(f"100,000 steps add {peaks_mib[1] - peaks_mib[0]:.1f} MiB")


if __name__ == "__main__":
    main()
