"""Installs a wheel, then a git+file:// URL, outside the checkout, and runs a user's test on each.

python benchmarks/install.py    # about three minutes; the URL installs the last commit
"""

import os
import subprocess
import tempfile
import venv
from pathlib import Path

from harness import ROOT

USERS_TEST = """
import os, pytest, torch

@pytest.mark.gpu_budget(mb=40)
def test_training(profiler):
    torch.manual_seed(0)
    layers = torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.to(profiler.device).parameters())
    batch = torch.randn(int(os.environ["BATCH"]), 256, device=profiler.device)

    def step():
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    profiler(step)
"""


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv.create(folder / "venv", with_pip=True)

        def run(*args, status=0, cwd=folder, batch=1024):
            environ = os.environ | {"BATCH": str(batch), "OMP_NUM_THREADS": "1"}
            done = subprocess.run([folder / "venv/bin" / args[0], *args[1:]], cwd=cwd, env=environ)
            assert done.returncode == status, args

        run("pip", "wheel", "--quiet", "--no-deps", ROOT)
        sources = {"wheel": next(folder.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}
        for kind, source in sources.items():
            run("pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", source)
            project = folder / kind
            project.mkdir()
            (project / "test_training.py").write_text(USERS_TEST)
            run("pytest", "-q", "--update-baselines", cwd=project)
            run("pytest", "-q", "--gpu-budget", "--gpu-budget-strict", cwd=project)
            run("pytest", "-q", "--gpu-budget", cwd=project, batch=4096, status=1)
            run("gpubudget", "--version")
            run("pip", "uninstall", "--quiet", "--yes", "pytest-gpubudget")
            print(f"{kind}: records, passes unchanged, and fails a larger batch", flush=True)


if __name__ == "__main__":
    main()
