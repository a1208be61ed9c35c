"""Training loops without an optimizer of torch's, under the marker alone."""

import pytest

SET_UP = """
    def build():
        model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1)).cuda()
        return model, torch.ones(64, 1024).cuda()
"""
UPDATES = {
    "in place": "with torch.no_grad(): weight -= 1e-6 * weight.grad",
    "through data": "weight.data.add_(weight.grad, alpha=-1e-6)",
    "by assignment": "weight.data = weight.data - 1e-6 * weight.grad",
    "in a list": "torch._foreach_add_([weight.data], [weight.grad], alpha=-1e-6)",
}


def training(update, fake=False):
    return (
        SET_UP
        + f"""
    @pytest.mark.gpu_budget(fake={fake})
    def test_it():
        (model, batch), history = build(), []
        for n in range(int(knob("STEPS", 30))):
            loss = model(batch).sum()
            for _ in range(int(knob("READS", 0))):
                loss.item()
            loss.backward()
            history += [loss * 2] if knob("LEAKS", 0) else []
            if (n + 1) % knob("EVERY", 1) == 0:
                for weight in model.parameters():
                    {update}
                model.zero_grad()
    """
    )


def steps(test):
    return test.measurements[0]["memory"]["window_steps"]


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_each_update_is_a_step(predicting, update, fake):
    predicting.write(training(update, fake))
    assert steps(predicting.check(STEPS=7).tests["test_it"]) == 6
    assert steps(predicting.check(STEPS=13, EVERY=3).tests["test_it"]) == 4


def test_it_is_judged_by_its_step_and_not_by_its_length(predicting):
    predicting.write(training(UPDATES["in place"]))
    predicting.update(STEPS=10)
    longer = predicting.check(STEPS=30).tests["test_it"]
    assert (longer.outcome, longer.verdicts["work"]) == ("passed", "pass")
    phases = longer.measurements[0]["profile"]["phases_s"]
    assert phases["optimizer"] > phases["data"]
    assert predicting.check(STEPS=5, READS=4).tests["test_it"].verdicts["work"] == "fail"
    leak = predicting.check(LEAKS=1).tests["test_it"].by_kind["leak"]
    assert leak["verdict"] == "fail" and "history += [loss * 2]" in leak["message"]


def test_what_updates_nothing_or_is_no_loop_stays_one_step(predicting):
    predicting.write(
        SET_UP
        + """
    pytestmark = pytest.mark.gpu_budget

    def test_gradients_of_samples():
        (model, batch), found = build(), []
        for sample in batch:
            model.zero_grad()
            model(sample).backward()
            found.append(model[2].weight.grad.clone())

    def test_two_passes():
        model, batch = build()
        model(batch).sum().backward()
        model[2].reset_parameters()
        model(batch).sum().backward()

    def test_new_models():
        for _ in range(4):
            model, batch = build()
            model(batch).sum().backward()
            model[2].reset_parameters()

    def test_gradcheck():
        x = torch.ones(3, dtype=torch.float64, device="cuda", requires_grad=True)
        for _ in range(3):
            assert torch.autograd.gradcheck(torch.sin, x)
    """
    )
    tests = predicting.check().tests.values()
    assert [(test.outcome, steps(test)) for test in tests] == [("passed", 1)] * 4


def test_two_models_that_take_turns_and_an_optimizer_of_torchs_set_one_pace(predicting):
    predicting.write(
        SET_UP
        + """
    pytestmark = pytest.mark.gpu_budget

    def climb(model, batch):
        model(batch).sum().backward()
        for weight in model.parameters():
            weight.data += 1e-6 * weight.grad

    def test_in_turns():
        one, other = build(), build()
        for _ in range(6):
            climb(*one)
            climb(*other)

    def test_before_an_optimizer():
        model, batch = build()
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        for _ in range(6):
            climb(model, batch)
            climb(model, batch)
            optimizer.step()
    """
    )
    assert [steps(test) for test in predicting.check().tests.values()] == [5, 6]
