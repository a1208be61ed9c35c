"""Under fake=True, nothing is decided on a value that was never computed."""

PREAMBLE = """
import json, math, statistics
from contextlib import suppress
import numpy as np
from pytest_gpubudget.model.errors import CannotPredict

pytestmark = pytest.mark.gpu_budget(fake=bool(knob("FAKE", 1)))

def test_all():
    passed = []
    for name, case in list(globals().items()):
        if name.startswith("test_") and name != "test_all":
            scores = nn.Linear(8, 8)(torch.randn(4, 8)) + 1000
            with suppress(AssertionError, CannotPredict):
                case(scores, scores.mean())
                passed.append(name.removeprefix("test_"))
    open("passed", "w").write(" ".join(passed))

def evaluate(loss):
    return {"loss": float(loss)}

def is_small(number):
    return number < 2

def is_large(number):
    return number > 2

class Meter:
    total = 0.0
    def add(self, loss):
        self.total += float(loss)
"""
#: The loss is near 1,000. Each of these is false with data, so none may pass without.
FALSE = [
    "assert float(loss) < 2",
    "assert not float(loss) > 2",
    "assert not loss.item() > 2",
    "assert not loss > 2",
    "assert not (scores > 2).any()",
    "assert (scores < 2).all()",
    "assert (scores < 2).sum() == 32",
    "assert (scores < 2).sum().item() == 32",
    "assert (scores < 2).float().mean() > 0.9",
    "assert not evaluate(loss)['loss'] > 2",
    "assert is_small(float(loss))",
    "assert not is_large(float(loss))",
    "meter = Meter(); meter.add(loss); assert not meter.total > 2",
    "assert min(1.5, float(loss) * -1) > 0",
    "assert max(0.0, float(loss)) < 2",
    "assert max(0.0, loss.item()) < 2",
    "assert math.exp(loss.item() / 100) < 3",
    "assert statistics.mean([loss.item()] * 2) < 2",
    "assert np.mean([loss.item()] * 2) < 2",
    "assert not np.mean([loss.item()] * 2) > 2",
    "assert round(loss.item()) == 1",
    "assert loss.item() == pytest.approx(1)",
    "assert float(loss) != pytest.approx(1000, abs=50)",
    "assert torch.tensor([1.0, loss.item(), 1.0]).gt(2).sum() == 0",
    "assert torch.allclose(scores, torch.zeros(4, 8))",
    "assert not torch.equal(scores, scores.clone())",
    "torch.testing.assert_close(scores, torch.zeros(4, 8))",
    "np.testing.assert_allclose(loss.item(), 1)",
    "assert np.asarray(scores.detach()).max() < 2",
    "assert torch.zeros(1).copy_(loss.detach()) == 0",
    "assert torch.zeros(1).fill_(loss.item()).isnan()",
    "assert (scores + torch.eye(8)[0] * 50).argmax(1)[0] == 4",
]
#: These hold with data, and need none.
TRUE = [
    "assert torch.isfinite(loss) and not scores.isnan().any()",
    "assert math.isfinite(loss.item()) and not math.isnan(float(loss))",
    "json.loads(json.dumps({'loss': round(loss.item(), 3), 'mean': float(loss)}))",
    "print(f'{loss:.3f} {math.exp(loss.item() / 1e3):.1f} {float(loss):.2f}', scores)",
    "assert torch.ones(64, 8192, dtype=torch.long).cumsum(1)[3, -1] == 8192",
    "meter = Meter(); meter.add(loss); print(meter.total, evaluate(loss))",
    "assert torch.randperm(100).sum() == 4950",
    "assert torch.ones(1024, 1024).min() == 1",
]


def test_what_is_false_with_data_never_passes_without(predicting):
    cases = (f"def test_{n}(scores, loss):\n    {line}\n" for n, line in enumerate(FALSE + TRUE))
    predicting.write(PREAMBLE + "\n".join(cases))
    for fake in (0, 1):
        predicting.check("-k", "test_all", FAKE=fake).assert_outcomes(passed=1)
        passed = map(int, (predicting.path / "passed").read_text().split())
        assert {(FALSE + TRUE)[n] for n in passed} == set(TRUE)


LIBRARY = """
import torch

def costly(scores):
    return torch.zeros(2**20, device=scores.device).sum() + scores.sum()

def shortcut(scores):
    if (scores > 0).all():
        return scores
    return costly(scores)

def negated(scores):
    if not scores.sum() > 0:
        scores = costly(scores)
    return scores

def by_a_number(scores):
    return scores if scores.max().item() > 0 else costly(scores)

def early_stop(scores):
    for step in range(3):
        if step and scores.sum() > 0:
            break
        if step == 2:
            costly(scores)

def check(scores):
    if scores.sum() > 0:
        raise ValueError
    costly(scores)

def selection(scores):
    scores.flatten()[scores.flatten() < 0].repeat(2**15)

def endless(scores):
    while scores.sum() > 0:
        scores = scores - 1
"""


def test_a_library_takes_the_branch_that_needs_memory_and_it_is_named(predicting, monkeypatch):
    monkeypatch.setattr("pytest_gpubudget.predict.fake.reading.branches._MOST_ROUNDS", 50)
    folder = predicting.path / "site-packages"
    folder.mkdir()
    (folder / "deciding.py").write_text(LIBRARY)
    predicting.pytester.syspathinsert(folder)
    names = ["shortcut", "negated", "by_a_number", "early_stop", "check", "selection"]
    predicting.write(f"""
        import deciding

        @pytest.mark.parametrize("name", {[*names, "endless"]})
        @pytest.mark.gpu_budget(fake=True)
        def test_it(name):
            getattr(deciding, name)(torch.randn(4, 8, device="cuda"))
    """)
    result = predicting.check("--tb=no")
    for name in names:
        test = result.tests[f"test_it[{name}]"]
        named = test.measurements[0]["memory"]["prediction"]["not_derived"]
        assert (name, test.outcome) == (name, "passed") and test.peak >= 4
        assert any("deciding.py:" in each for each in named) == (name != "check")
    assert "the loop at deciding.py" in result.text
