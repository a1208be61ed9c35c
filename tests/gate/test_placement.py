"""Work that moves between the host and the card, and changes that only regroup it."""

import pytest
import torch

DISTILLING = """
    def mlp(depth=3):
        return nn.Sequential(*(nn.Linear(128, 128) for _ in range(depth)))

    @pytest.mark.gpu_budget(growth=None)
    def test_it():
        here, there = os.getenv("STUDENT", "cuda"), os.getenv("TEACHER", "cuda")
        torch.set_float32_matmul_precision(os.getenv("PRECISION", "highest"))
        student, teacher, x = mlp().to(here), mlp().to(there), torch.ones(512, 128)
        ours, theirs = x.to(here), x.to(there)
        optimizer = torch.optim.SGD(student.parameters(), 0.0)
        for _ in range(3):
            with torch.no_grad():
                target = teacher(theirs)
            for _ in range(int(knob("ROTATIONS", 0))):
                torch.eye(3) @ torch.eye(3)
            (student(ours) - target.to(here)).square().mean().backward()
            optimizer.step()
"""
FORWARD_FLOPS = 3 * 2 * 512 * 128 * 128


@pytest.fixture(autouse=True)
def _usual_precision():
    yield
    torch.set_float32_matmul_precision("highest")


def test_a_model_that_is_left_on_the_host_fails_at_its_line(predicting):
    predicting.write(DISTILLING)
    predicting.update()
    check = predicting.check(TEACHER="cpu").tests["test_it"].by_kind["work"]
    assert f"FLOPs on the host 0 → {FORWARD_FLOPS:,} a step" in check["message"]
    assert check["verdict"] == "fail" and "target = teacher(theirs)" in check["message"]
    check = predicting.check(TEACHER="cpu", STUDENT="cpu").tests["test_it"].by_kind["work"]
    assert check["verdict"] == "fail" and "FLOPs on the host 0 →" in check["message"]


def test_a_little_arithmetic_on_the_host_passes(predicting):
    predicting.write(DISTILLING)
    predicting.update()
    test = predicting.check(ROTATIONS=1).tests["test_it"]
    assert test.outcome == "passed" and test.measurements[0]["work"]["on_host"]["flops"] == 54


def test_bringing_a_model_to_the_card_passes(predicting):
    predicting.write(DISTILLING.replace("mlp().to(there)", "mlp(12).to(there)"))
    predicting.update(TEACHER="cpu")
    test = predicting.check("--gpu-budget-strict").tests["test_it"]
    assert test.outcome == "passed"
    assert "by work that the host did" in test.by_kind["gpu_time"]["message"]


def test_less_work_on_the_host_excuses_no_more_than_itself(predicting):
    predicting.write(DISTILLING.replace("128", "1024").replace("None)", "None, fake=True)"))
    predicting.update(PRECISION="high", ROTATIONS=100)
    assert predicting.check().tests["test_it"].verdicts["gpu_time"] == "fail"


def test_a_suite_that_never_names_the_device_is_not_told_of_the_host(predicting):
    predicting.write(DISTILLING.replace("512", "int(knob('ROWS', 512))"))
    predicting.update(TEACHER="cpu", STUDENT="cpu")
    check = predicting.check(TEACHER="cpu", STUDENT="cpu", ROWS=1024).tests["test_it"].by_kind
    assert check["work"]["verdict"] == "fail" and "on the host" not in check["work"]["message"]


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("loss.detach().cpu()", "loss.item()", "pass"),
        ("torch.rand(1)", "torch.rand(1).item()", "pass"),
        ("loss.detach().cpu()", "loss.detach().cpu().item()", "pass"),
        ("loss.detach().cpu()", "loss.detach().cpu(), loss.item()", "fail"),
    ],
)
def test_only_a_further_wait_for_the_card_is_a_sync(predicting, before, after, verdict):
    predicting.write(f"""
        @pytest.mark.gpu_budget
        def test_it():
            model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5))).cuda()
            optimizer = torch.optim.SGD(model.parameters(), 0.0)
            for _ in range(3):
                loss = model(torch.ones(4, 8, device="cuda")).sum()
                loss.backward()
                ({after}) if knob("CHANGED", 0) else ({before})
                optimizer.step()
    """)
    predicting.update()
    assert predicting.check(CHANGED=1).tests["test_it"].verdicts["work"] == verdict


def test_joining_projections_passes_unless_their_products_slow_down(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(growth=None, fake=True)
        def test_it():
            torch.set_float32_matmul_precision(os.getenv("PRECISION", "high"))
            parts = int(knob("PARTS", 3))
            layers = nn.ModuleList(nn.Linear(128, 384 // parts) for _ in range(parts)).cuda()
            optimizer = torch.optim.AdamW(layers.parameters())
            x = torch.ones(int(knob("ROWS", 64)), 128, device="cuda")
            for _ in range(3):
                sum(layer(x).sum() for layer in layers).backward()
                optimizer.step()
    """)
    predicting.update()
    test = predicting.check("--gpu-budget-strict", PARTS=1).tests["test_it"]
    assert test.outcome == "passed" and "at this size" in test.by_kind["gpu_time"]["message"]
    predicting.update(ROWS=8192)
    test = predicting.check(PARTS=1, ROWS=8192, PRECISION="highest").tests["test_it"]
    assert "though the host has less" in test.by_kind["gpu_time"]["message"]


@pytest.mark.parametrize(("waits", "verdict"), [(0, "pass"), (1, "fail")])
def test_a_few_more_operators_may_spare_a_wait(predicting, waits, verdict):
    predicting.write("""
        def test_it(profiler):
            model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24))).cuda().eval()
            x = torch.ones(512, 512, device="cuda")
            @torch.no_grad()
            def step():
                y = model(x)[0, :8]
                if knob("WAITS", 1):
                    y = torch.tensor(y.cpu().numpy(), device="cuda")
                for _ in range(int(knob("MORE", 0))):
                    y = y.sin()
            profiler(step, steps=2)
    """)
    predicting.update()
    assert predicting.check(MORE=12, WAITS=waits).tests["test_it"].verdicts["work"] == verdict
