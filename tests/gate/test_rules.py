"""Baselines that an earlier release's rules of prediction made."""

import json

import pytest

from pytest_gpubudget.devices.predicted import RULES

TRAINING = """
    def test_it(profiler):
        layers = [nn.Linear(1024, 1024) for _ in range(int(knob("LAYERS", 2)))]
        model = nn.Sequential(*layers).to(profiler.device)
        batch = torch.ones(8, 1024, device=profiler.device)
        profiler(lambda: model(batch).sum().backward(), steps=2)
"""
STRICTLY = ("--gpu-budget-strict", "--gpu-budget-fail-inconclusive")


def entry_of(suite):
    ((name, text),) = suite.baselines("memory/*/*").items()
    stored = json.loads(text)
    return suite.path / "baselines" / name, stored, stored["tests"]["test_it"]["default"]


@pytest.mark.parametrize("lacks", [(), ("composition",)])
def test_other_rules_fail_nothing_but_a_doubled_model(predicting, lacks):
    predicting.write(TRAINING)
    predicting.update()
    path, stored, entry = entry_of(predicting)
    assert entry.pop("rules") == RULES
    entry["peak_allocated_bytes"] //= 3
    entry["work"]["operators"] = entry["work"]["bytes"] = 1
    for key in lacks:
        del entry[key]
    path.write_text(json.dumps(stored))

    unchanged = predicting.check(*STRICTLY)
    assert unchanged.ret == 0 and "record it again with --update-baselines" in unchanged.text
    doubled = predicting.check(LAYERS=4)
    assert doubled.tests["test_it"].verdicts["memory"] == "fail" and "are ×2." in doubled.text

    predicting.update()
    assert entry_of(predicting)[2]["rules"] == RULES
    renewed = predicting.check(*STRICTLY)
    assert renewed.ret == 0 and "record it again" not in renewed.text
    assert renewed.tests["test_it"].verdicts["work"] == "pass"


def test_times_from_before_redirection_fail_nothing(predicting):
    predicting.ini()
    predicting.use_virtual_clock()
    predicting.write("""
        def test_it(profiler, spend):
            profiler(lambda: (mib(1, profiler.device), spend(knob("MS", 10))), steps=30)
    """)
    predicting.update()
    (folder,) = (predicting.path / "baselines/time").iterdir()
    folder.rename(folder.with_name(folder.name.removesuffix("-redirected")))
    result = predicting.check(*STRICTLY, MS=12)
    assert result.ret == 0 and "taken without the predicted GPU: record it again" in result.text


def test_an_update_renews_the_rules_of_a_peak_that_stays(predicting):
    predicting.write(TRAINING)
    predicting.update()
    path, stored, entry = entry_of(predicting)
    del entry["rules"]
    path.write_text(json.dumps(stored))
    assert predicting.check().tests["test_it"].verdicts["memory"] == "pass"
    predicting.update()
    assert entry_of(predicting)[2]["rules"] == RULES


def test_a_peak_that_other_rules_took_for_the_devices_fails_nothing(predicting):
    predicting.write("def test_it(profiler): mib(8, os.environ.get('ON', 'cpu'))")
    predicting.update(ON="cuda")
    path, stored, entry = entry_of(predicting)
    del entry["rules"]
    path.write_text(json.dumps(stored))
    result = predicting.check(*STRICTLY)
    assert "record it again" in result.text and result.tests["test_it"].outcome == "passed"
