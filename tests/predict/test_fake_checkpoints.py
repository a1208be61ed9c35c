"""Saving and loading under fake=True. Real checkpoints are written here, outside that mode."""

import importlib.util
import os
import shutil

import pytest
import torch
from torch import nn

HAS_SAFETENSORS = importlib.util.find_spec("safetensors") is not None
PREAMBLE = """
    import io, json, pickle, shutil, tempfile
    from os import remove, replace
    from pathlib import Path
    from torch import save
    from pytest_gpubudget.model.errors import CannotPredict

    pytestmark = pytest.mark.gpu_budget(fake=True)
    LAST = Path("checkpoint-500")

    @pytest.fixture
    def model():
        return nn.Linear(1024, 1024)

    @pytest.fixture
    def state(model):
        return model.state_dict()
"""
#: What training code does to the folder that `write_run` fills.
HARMS = {
    "by_name": "torch.save(state, 'last.pt')",
    "by_an_imported_name": "save(state, Path('last.pt'))",
    "without_a_suffix": "torch.save(state, 'weights')",
    "over_another_file": "torch.save(state, 'notes.txt')",
    "with_real_values": "torch.save({'step': 3}, 'last.pt')",
    "in_the_old_format": "torch.save(state, 'last.pt', _use_new_zipfile_serialization=False)",
    "through_a_link": "torch.save(state, 'link.pt')",
    "through_a_new_link": "os.symlink(os.path.abspath('last.pt'), '../to'); open('../to', 'wb')",
    "through_a_linked_folder": "torch.save(state, 'latest/model.bin')",
    "into_an_open_file": "torch.save(state, open('last.pt', 'wb'))",
    "by_a_descriptor": "os.close(os.open('last.pt', os.O_WRONLY | os.O_TRUNC))",
    "by_pickle": "Path('last.pt').write_bytes(pickle.dumps(state))",
    "opened_and_left": "open('last.pt', 'wb').close()",
    "atomically": "torch.save(state, 'new'); replace('new', 'last.pt')",
    "by_a_copy": "torch.save(state, '../new.pt'); shutil.copyfile('../new.pt', 'last.pt')",
    "with_a_backup": "os.rename('last.pt', 'old'); torch.save(state, 'last.pt'); os.remove('old')",
    "rotating": "os.replace('last.pt', 'weights'); torch.save(state, 'last.pt')",
    "removing": "remove('last.pt'); Path('weights').unlink()",
    "removing_a_folder": "shutil.rmtree(LAST)",
    "removing_by_parts": "[p.unlink() for p in LAST.iterdir()]; LAST.rmdir()",
    "removing_all": "shutil.rmtree('.')",
    "starting_afresh": "shutil.rmtree(LAST); LAST.mkdir(); save(state, LAST / 'model.bin')",
    "moving_a_folder": "os.rename(LAST, 'old'); shutil.rmtree('old')",
    "staging": "os.mkdir('n'); save(state, 'n/model.bin'); shutil.rmtree(LAST); replace('n', LAST)",
    "its_configuration": "Path('checkpoint-500/config.json').write_text('{}')",
    "a_shard_beside": "torch.save(state, 'checkpoint-500/model-2.bin')",
    "a_later_one": "os.mkdir('checkpoint-900'); torch.save(state, 'checkpoint-900/model.bin')",
    "from_the_future": "torch.save({}, 'skewed.pt'); os.remove('skewed.pt')",
    "moving_one_from_the_future": "os.rename('skewed.pt', 'old')",
}
REFUSED = {
    "in_place": "torch.save(state, open('last.pt', 'r+b'))",
    "torchscript": "torch.jit.trace(model, torch.ones(1024), check_trace=False).save('last.pt')",
    "export": "torch.export.save(None, 'last.pt')",
    "onnx": "torch.onnx.export(model, (torch.ones(1024),), 'last.pt')",
}
if HAS_SAFETENSORS:
    HARMS["safetensors"] = "import safetensors.torch as st; st.save_file(state, 'last.pt')"
    HARMS["as_bytes"] = (
        "import safetensors.torch as st; open('last.pt', 'wb').write(st.save(state))"
    )


def write_run(folder):
    (folder / "checkpoint-500").mkdir(parents=True)
    for name in ("last.pt", "weights", "skewed.pt", "checkpoint-500/model.bin"):
        torch.save(nn.Linear(4, 4).state_dict(), folder / name)
    os.utime(folder / "skewed.pt", (2**32, 2**32))
    (folder / "checkpoint-500/config.json").write_text('{"width": 4}')
    (folder / "notes.txt").write_text("three weeks of training")
    (folder / "link.pt").symlink_to("last.pt")
    (folder / "latest").symlink_to("checkpoint-500")
    return contents(folder)


def contents(folder):
    paths = folder.rglob("*")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def test_a_real_checkpoint_is_never_replaced_or_deleted(predicting):
    cases = HARMS | REFUSED
    before = {name: write_run(predicting.path / name) for name in cases}
    predicting.write(f"""{PREAMBLE}
    def test_it(model, state, monkeypatch):
        top, refused = Path.cwd(), set()
        for name, code in {cases!r}.items():
            monkeypatch.chdir(top / name)
            try:
                exec(code, globals() | locals())
            except CannotPredict:
                refused.add(name)
        assert refused == {set(REFUSED)!r}
    """)
    result = predicting.check()
    assert [name for name in cases if contents(predicting.path / name) != before[name]] == []
    result.assert_outcomes(passed=1)


def test_nor_by_a_fixture_that_ends_or_a_test_that_crashes(predicting):
    before = write_run(predicting.path / "run")
    predicting.write(f"""{PREAMBLE}
    @pytest.fixture(scope="session")
    def shared():
        yield
        torch.save(torch.full((2**20,), 3.0), "shared.pt")

    @pytest.fixture
    def saving(state):
        yield
        torch.save(state, "run/last.pt")

    def test_crash(state):
        with open("run/weights", "wb"):
            raise KeyError

    def test_fixture(shared, saving, state, request):
        request.addfinalizer(lambda: torch.save(state, "run/weights"))
    """)
    predicting.run().assert_outcomes(passed=1, failed=1)
    assert contents(predicting.path / "run") == before
    assert torch.load(predicting.path / "shared.pt").mean() == 3


def test_the_test_sees_its_own_files_as_it_left_them(predicting):
    write_run(predicting.path / "run")
    functions = open, os.remove, os.open, shutil.rmtree, torch.save, torch.load
    predicting.write(f"""{PREAMBLE}
    def test_it(state):
        torch.save(state, "run/last.pt")
        assert torch.load("run/last.pt")["weight"].shape == (1024, 1024)
        Path("run/checkpoint-500/config.json").write_text("[1024]")
        assert json.load(open("run/checkpoint-500/config.json")) == [1024]
        with tempfile.TemporaryDirectory() as folder:
            torch.save(torch.arange(3), f"{{folder}}/new")
            os.rename(f"{{folder}}/new", f"{{folder}}/own.pt")
            torch.save(torch.arange(4), f"{{folder}}/own.pt")
            assert torch.load(f"{{folder}}/own.pt").tolist() == [0, 1, 2, 3]
        assert not os.path.exists(folder)
        Path("run/notes.txt").write_text("an ordinary file")
    """)
    predicting.check().assert_outcomes(passed=1)
    assert (predicting.path / "run/notes.txt").read_text() == "an ordinary file"
    assert functions == (open, os.remove, os.open, shutil.rmtree, torch.save, torch.load)


def test_a_stub_is_small_and_loads_only_without_data(predicting):
    predicting.write(f"""{PREAMBLE}
    def test_save():
        state = nn.Linear(2**16, 2**16).state_dict()
        torch.save({{"model": state, "step": torch.tensor(7)}}, "a.pt")

    def test_load():
        saved = torch.load("a.pt")
        nn.Linear(2**16, 2**16).load_state_dict(saved["model"])
        assert saved["step"] == 7
    """)
    predicting.check().assert_outcomes(passed=2)
    assert (predicting.path / "a.pt").stat().st_size < 2**12
    with pytest.raises(RuntimeError, match=r"data\.pkl"):
        torch.load(predicting.path / "a.pt")


def test_a_safetensors_stub_is_no_safetensors_file(predicting):
    safetensors = pytest.importorskip("safetensors.torch")
    predicting.write(f"""{PREAMBLE}
    from safetensors import torch as st

    def test_it(model, state):
        st.save_file(state, "a.safetensors")
        model.load_state_dict(st.load_file("a.safetensors"))
        model.load_state_dict(st.load(st.save(state)))
    """)
    predicting.check().assert_outcomes(passed=1)
    assert (predicting.path / "a.safetensors").stat().st_size < 2**12
    with pytest.raises(Exception, match="header"):
        safetensors.load_file(predicting.path / "a.safetensors")


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
def test_weights_are_loaded_as_shapes(predicting, kind):
    saved = {"weight": torch.ones(2048, 1024), "tokens": torch.arange(2**18)}
    if kind == "torch":
        torch.save(saved, predicting.path / "real")
    else:
        pytest.importorskip("safetensors.torch").save_file(saved, predicting.path / "real")
    load = "torch import load" if kind == "torch" else "safetensors.torch import load_file as load"
    predicting.write(f"""
        from {load}

        @pytest.mark.gpu_budget(fake=bool(knob("FAKE", 1)))
        def test_it(profiler):
            saved = {{name: tensor.to(profiler.device) for name, tensor in load("real").items()}}
            assert saved["tokens"][-1] == 2**18 - 1
            assert (str(saved["weight"][0, 0].item()), knob("FAKE", 1)) in [("nan", 1), ("1.0", 0)]
    """)
    fake, real = (predicting.check(FAKE=n).tests["test_it"] for n in (1, 0))
    assert fake.outcome == real.outcome == "passed"
    assert fake.peak == real.peak == pytest.approx(10, abs=0.01)
