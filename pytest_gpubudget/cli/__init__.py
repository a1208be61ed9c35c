"""The gpubudget command."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_gpubudget import __version__
from pytest_gpubudget.model.errors import GpuBudgetError, ReportError, SettingError
from pytest_gpubudget.model.units import counted
from pytest_gpubudget.report import formats
from pytest_gpubudget.system.files import write_atomically

_FORMATS = f"FORMAT is one of {', '.join(formats.NAMES)}; .json, .md and .html files need none"


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all is well, 1 if something failed its check, and 2 if nothing could be done."""
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except GpuBudgetError as error:
        print(f"gpubudget {arguments.command}: {error}", file=sys.stderr)
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpubudget", description="Tools of pytest-gpubudget.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Any, about: str, **options: Any) -> Any:
        found = commands.add_parser(name, help=about, description=about, **options)
        found.set_defaults(run=run)
        return found.add_argument

    about = "measure a script as it is; 1 if it is over --mb or does not fit the card"
    usage = "%(prog)s [OPTION ...] SCRIPT [ARG ...]"
    # Without abbreviations, as those could be the script's own options.
    add = command("run", _run, about, usage=usage, allow_abbrev=False)
    about = "the card to predict for. Default: this machine's GPU is measured, or else an A100"
    add("--gpu", metavar="NAME", help=f"{about} is predicted")
    add("--mb", metavar="SIZE", help="ceiling on the allocated peak: MiB, or text such as 70GiB")
    add("--fake", action="store_true", help="tensors have no data, so a model of any size runs")
    add("--ranks", type=int, metavar="N", help="with --fake: it is one of N ranks, as in torchrun")
    add("--steps", type=int, metavar="N", help="end the script after N optimizer steps")
    add("-o", "--output", action="append", default=[], metavar="[FORMAT:]PATH", help=_FORMATS)
    add("-m", dest="module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and all its own arguments")

    add = command("report", _report, "show a saved JSON report, or write it in other formats")
    add("saved", type=Path, metavar="REPORT")
    add("outputs", nargs="*", metavar="[FORMAT:]PATH", help=_FORMATS)
    add("-o", "--output", action="append", default=[], metavar="[FORMAT:]PATH", help="the same")

    add = command("compare", _compare, "judge one saved report against another; 1 if a test fails")
    add("old", type=Path, metavar="OLD")
    add("new", type=Path, metavar="NEW")
    add("-o", "--output", action="append", default=[], metavar="[FORMAT:]PATH", help=_FORMATS)
    add("--strict", action="store_true", help="what cannot be compared fails")
    add("--fail-inconclusive", action="store_true", help="an inconclusive check fails too")

    add = command("history", _history, "show trends, steps and slow drift")
    about = "a folder of reports, or of baselines, whose commits are read (default: baselines)"
    add("folder", nargs="?", type=Path, default=Path("baselines"), metavar="FOLDER", help=about)
    about = "plots in an .html file, or the series in a .json file"
    add("-o", "--output", action="append", default=[], type=Path, metavar="PATH", help=about)
    add("-k", default="", metavar="TEXT", help="only the tests whose id contains this")

    about = "hold the plugin's peaks, times, verdicts and predictions against the local GPU"
    add = command("selfcheck", _selfcheck, about)
    add("--device", default="cuda", help="cuda (the default), cuda:N or cpu")
    about = "where the figures are saved (default: %(default)s)"
    add("-o", "--output", type=Path, default=Path("gpubudget-selfcheck.json"), help=about)
    about = "of the parts checks, peaks, kernels, steps and gate; CASE may hold * and ?"
    add("--only", nargs="+", action="extend", default=[], metavar="PART[:CASE]", help=about)
    about = "what is left after this long is saved as not run (default: %(default)s)"
    add("--deadline", type=float, default=450, metavar="SECONDS", help=about)
    return parser


def _outputs(given: Sequence[str], *inputs: Path) -> list[tuple[str, Path]]:
    found = [formats.parse(each, Path()) for each in given]
    for _, path in found:
        if any(path.resolve() == each.resolve() for each in inputs):
            raise SettingError(f"{path} is being read; write to another file")
    return found


def _show(document: dict[str, Any], outputs: Sequence[tuple[str, Path]], table: bool) -> None:
    from pytest_gpubudget.report import terminal

    try:
        if table:
            print(*terminal.failures(document), *terminal.render(document, False), sep="\n")
        for name, path in outputs:
            formats.write(name, path, document)
            print(f"Wrote the report {path}")
    except (ArithmeticError, LookupError, ValueError) as error:
        raise ReportError(f"The report has figures that do not fit together ({error!r})") from None


def _run(arguments: argparse.Namespace) -> int:
    from pytest_gpubudget.cli import run

    command, plan = run.command_of(arguments), run.plan_of(arguments)
    outputs = _outputs(arguments.output, Path(command[0]))
    status, report = run.run(command, arguments.module, plan)
    if report is not None:
        _show(report, outputs, table=False)
    return status


def _report(arguments: argparse.Namespace) -> int:
    from pytest_gpubudget.report import loading

    outputs = _outputs([*arguments.outputs, *arguments.output], arguments.saved)
    _show(loading.load(arguments.saved), outputs, table=not outputs)
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    from pytest_gpubudget.cli.compare import compare
    from pytest_gpubudget.model.checks import Strictness
    from pytest_gpubudget.report import loading, terminal

    outputs = _outputs(arguments.output, arguments.old, arguments.new)
    old, new = loading.load(arguments.old), loading.load(arguments.new)
    strictness = Strictness(arguments.strict, inconclusive=arguments.fail_inconclusive)
    judged = compare(old, new, str(arguments.old), strictness)
    _show(judged, outputs, table=True)
    present = {test["nodeid"] for test in new["tests"]}
    for nodeid in (gone := [t["nodeid"] for t in old["tests"] if t["nodeid"] not in present]):
        print(f"Only in {arguments.old}: {terminal.shown_label(nodeid)}")
    checks = [check for test in judged["tests"] for check in test["checks"]]
    has_failed = bool(judged["summary"]["outcomes"].get("failed") or (gone and arguments.strict))
    if not has_failed and all(
        c["kind"] in ("budget", "leak") or c["verdict"] == "no-baseline" for c in checks
    ):
        raise ReportError("the reports have no figure in common, so nothing was compared")
    return int(has_failed)


def _history(arguments: argparse.Namespace) -> int:
    from pytest_gpubudget.cli.history import sources, views
    from pytest_gpubudget.report.terminal import inert

    folder: Path = arguments.folder
    for path in arguments.output:
        if path.suffix.lower() not in (".html", ".json"):
            raise SettingError(f"{path}: expected an .html or a .json file")
    if not folder.is_dir():
        raise SettingError(f"{folder} is not a folder; name one of reports, or of baselines")
    if is_git := sources.is_baseline_folder(folder):
        try:
            history = sources.from_git(folder)
        except SettingError as error:
            raise SettingError(f"the commits of {folder} cannot be read: {error}") from None
    else:
        history = sources.from_reports(folder)
    for reason in history.skipped:
        print(f"warning: {inert(reason)}", file=sys.stderr)
    source = f"{counted(history.count, 'commit' if is_git else 'report')} of {folder}"
    if not (rows := [row for row in views.rows(history) if arguments.k in row.key.label]):
        raise ReportError(f"no figure{' of such a test' * bool(arguments.k)} is in {source}")
    print(*views.table(rows), "", views.summary(rows, source), sep="\n")
    for path in arguments.output:
        is_page = path.suffix.lower() == ".html"
        _save(path, views.page(rows, source) if is_page else views.as_json(rows))
        print(f"Wrote {path}")
    return 0


def _save(path: Path, text: str) -> None:
    try:
        write_atomically(path, text.encode(errors="backslashreplace"))
    except OSError as error:
        raise ReportError(f"cannot write {path}: {error.strerror}") from None


def _selfcheck(arguments: argparse.Namespace) -> int:
    from pytest_gpubudget.cli.selfcheck import campaign, tables
    from pytest_gpubudget.devices.backend import resolve_device

    try:
        device = resolve_device(arguments.device)
    except SettingError as error:
        raise SettingError(
            f"{error}. Nothing was checked; --device cpu checks the CPU back end."
        ) from None
    if not 0 < arguments.deadline < math.inf:
        raise SettingError(f"--deadline: expected seconds above zero, got {arguments.deadline:g}")
    for part, saved in campaign.run(device, arguments.only, arguments.deadline):
        _save(arguments.output, campaign.render(saved))
        print(tables.of_part(part, saved), end="\n\n", flush=True)
    print(f"Saved the figures in {arguments.output}", tables.last_line(saved), sep="\n")
    return int(any(verdict == "fail" for _, verdict in tables.verdicts(saved)))
