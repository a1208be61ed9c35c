"""--gpu-budget-against, on real repositories and with a virtual clock."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from test_fresh_runs import verdicts, wait_until

AGAINST = "--gpu-budget-against=main"
TEST = """
    from shop import model
    @pytest.mark.gpu_budget(slowdown="3%")
    def test_it(profiler, spend):
        def step():
            mib(model.MIB)
            spend(model.MS)
            with open(os.environ["LOG"], "a") as log:
                print("step", int(model.MS * 10), file=log)
        profiler(step, steps=20, warmup=0)
"""
# As an editable install does it: an import hook that knows the work tree's absolute path.
IMPORT_HOOK = """
import sys
from importlib.machinery import PathFinder
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [{folder!r}]) if name == "shop" else None
sys.meta_path.append(Finder)
"""


def git(*args):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *args], text=True)


def write_model(folder, ms=10, mib=4):
    Path(folder, "shop").mkdir(parents=True, exist_ok=True)
    Path(folder, "shop/__init__.py").touch()
    Path(folder, "shop/model.py").write_text(f"MS, MIB = {ms}, {mib}\n")


def commit():
    git("add", "--all")
    git("commit", "-qm", "work")


@pytest.fixture
def repo(suite):
    suite.use_virtual_clock()
    git("init", "-q", "-b", "main")
    Path(".gitignore").write_text("*\n!*/\n!*.py\n!tox.ini\n_built.py\n")
    return suite


def state():
    listings = (("status", "--porcelain"), ("stash", "list"), ("worktree", "list"), ("show-ref",))
    return [Path(".git/index").read_bytes(), *(git("--no-optional-locks", *a) for a in listings)]


def test_a_small_slowdown_and_more_memory_fail_and_the_repository_is_untouched(repo):
    repo.write(TEST)
    write_model(".")
    commit()
    write_model(".", ms=99)
    git("stash", "-q")
    write_model(".", ms=10.1)
    git("add", "shop")
    result = repo.run(AGAINST)
    assert (result.ret, verdicts(result)) == (0, ["pass"])
    assert "×1.010" in result.text and "×1.000, which is exact" in result.text

    write_model(".", ms=10.5, mib=6)
    before = state()
    result = repo.run(AGAINST)
    assert (verdicts(result), verdicts(result, "memory")) == (["fail"], ["fail"])
    result.stdout.fnmatch_lines(["Slower than main (*): *10.0 ms → 10.5 ms, ×1.050 (*6 pairs*"])
    assert state() == before
    assert (repo.leftovers(), repo.baselines()) == ([], {})

    steps = repo.processes("step")[40:-40]  # Each side runs alone first, and for the cause.
    rounds = set(zip(steps[::2], steps[1::2], strict=True))
    assert rounds == {(100, 105), (105, 100)}


@pytest.mark.parametrize("layout", ["pythonpath", "pth", "hook"])
def test_each_side_imports_its_own_copy(repo, monkeypatch, tmp_path_factory, layout):
    repo.write(TEST.replace("import model", "import model, _built"), "tests/test_it.py")
    write_model("src")
    Path("src/shop/_built.py").touch()
    site, source = tmp_path_factory.mktemp("site"), str(repo.path / "src")
    if layout == "pythonpath":
        repo.ini("pythonpath = src")
    elif layout == "pth":
        (site / "shop.pth").write_text(source)
        (site / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(site)!r})")
    else:
        (site / "sitecustomize.py").write_text(IMPORT_HOOK.format(folder=source))
    monkeypatch.setenv("PYTHONPATH", str(site))
    commit()
    write_model("src", mib=6)
    result = repo.run(AGAINST, "-o", "gpubudget_rerun=false", repo.path / "tests", fresh=True)
    check = result.tests["test_it"].by_kind["memory"]
    assert (check["reference"], check["value"]) == (4 << 20, 6 << 20)


def test_an_installed_copy_of_the_project_is_not_compared_with_itself(repo, tmp_path_factory):
    repo.write(TEST)
    write_model("src")
    commit()
    write_model(installed := tmp_path_factory.mktemp("site-packages"))
    repo.pytester.syspathinsert(installed)
    result = repo.run(AGAINST)
    assert verdicts(result) == ["inconclusive"] and "pip install -e" in result.text


def test_tests_that_are_new_broken_or_hang_on_the_other_side(repo):
    body = "\ndef test_{}(profiler, spend): {}; profiler(lambda: (mib(1), spend(5)), steps=5)"
    old = {"fails": "1 / 0", "hangs": "time.sleep(600)", "fine": "pass"}
    repo.write("".join(body.format(*test) for test in old.items()))
    repo.write("import missing_dependency", "test_import.py")
    commit()
    repo.write("".join(body.format(name, "pass") for name in [*old, "new"]))
    repo.write(body.format("imports", "pass"), "test_import.py")
    repo.write(body.format("file", "pass"), "test_new.py")
    files = ("test_it.py", "test_import.py", "test_new.py::test_file")
    result = repo.run(AGAINST, "--gpu-budget-strict", "--gpu-budget-timeout=8", *files)
    result.assert_outcomes(passed=3, failed=3)
    expected = {
        "test_fails": ("inconclusive", "ZeroDivisionError"),
        "test_hangs": ("inconclusive", "hung, and was stopped after 8 s"),
        "test_fine": ("pass", "matches main"),
        "test_new": ("no-baseline", "The test is new"),
        "test_imports": ("inconclusive", "No module named 'missing_dependency'"),
        "test_file": ("no-baseline", "The test is new"),
    }
    for name, (verdict, words) in expected.items():
        check = result.tests[name].by_kind["time"]
        assert check["verdict"] == verdict and words in check["message"]
    assert repo.leftovers() == []


def test_an_installed_copy_of_a_project_in_a_monorepo(repo, tmp_path_factory):
    site = tmp_path_factory.mktemp("venv") / "site-packages"
    for folder in (site, repo.path / "ml/src"):
        (folder / "mine").mkdir(parents=True)
        (folder / "mine/__init__.py").write_text("SIZE = 1")
    (repo.path / "ml/setup.py").touch()
    repo.write("import mine\n@pytest.mark.gpu_budget\ndef test_it(): mib(mine.SIZE)")
    commit()
    check = repo.run(AGAINST, fresh=True, PYTHONPATH=site).tests["test_it"].checks[-1]
    assert check["verdict"] == "inconclusive" and "from an installed copy" in check["message"]


def test_its_report_can_be_compared_with_any_other(repo, gpubudget):
    repo.write("def test_it(profiler, spend): profiler(lambda: (mib(1), spend(5)))")
    commit()
    repo.run(AGAINST)
    (repo.path / "report.json").rename("against.json")
    repo.check()
    for pair in (("against.json", "report.json"), ("report.json", "against.json")):
        status, text = gpubudget("compare", *pair)
        assert status == 0 and "matches" in text and "+0.0% at the same pace" in text
    (reports := repo.path / "reports").mkdir()
    for name in ("against.json", "report.json"):
        (repo.path / name).rename(reports / name)
    status, text = gpubudget("history", reports)
    assert status == 0 and "stable" in text and "degrading" not in text and "improving" not in text


def test_sides_that_need_one_lock_take_turns_as_whole_runs(repo):
    repo.write("""
        import fcntl
        @pytest.fixture(scope="session")
        def held():
            with open(os.environ["LOG"] + ".lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield
        def test_it(profiler, spend, held): profiler(lambda: (mib(1), spend(5)))
    """)
    commit()
    assert repo.run(AGAINST).tests["test_it"].verdicts["time"] == "pass"


def test_a_revision_that_cannot_be_found(repo, tmp_path_factory, monkeypatch):
    def error(ref):
        result = repo.run(f"--gpu-budget-against={ref}")
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        return result.text

    commit()
    git("commit", "-qm", "more", "--allow-empty")
    for ref in ("mian", "--output=x", ""):
        assert f"unknown git revision {ref!r}" in error(ref)
    clone = tmp_path_factory.mktemp("clone")
    git("clone", "-q", "--depth=1", repo.path.as_uri(), clone)
    monkeypatch.chdir(clone)
    assert "shallow clone" in error("HEAD~1")
    monkeypatch.chdir(tmp_path_factory.mktemp("plain"))
    assert "not in a git work tree" in error("main")


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_leaves_nothing_behind(repo):
    repo.write("def test_it(profiler): time.sleep(600)")
    commit()
    repo.write("def test_it(profiler): mib(1)")
    session = subprocess.Popen(
        [sys.executable, "-m", "pytest", AGAINST],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_until(lambda: len(repo.processes("ran")) == 2)
    session.send_signal(signal.SIGINT)
    assert "1 test: 1 interrupted" in session.communicate()[0]
    assert (session.returncode, repo.leftovers()) == (pytest.ExitCode.INTERRUPTED, [])


def test_both_sides_are_predicted(repo):
    repo.gpu = None
    repo.write(TEST.replace("model.MIB", "model.MIB, profiler.device"))
    write_model(".")
    commit()
    write_model(".", mib=11)
    check = repo.run(AGAINST).tests["test_it"].by_kind["memory"]
    assert (check["verdict"], check["reference"], check["value"]) == ("fail", 2**22, 12 * 2**20)
    assert "predicted for A100" in check["message"]
