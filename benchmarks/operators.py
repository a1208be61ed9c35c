"""torch's own samples of each operator and module: the prediction against the virtual GPU.

    .venv-cuda/bin/python benchmarks/operators.py    # about three minutes; needs expecttest

docs/operators.md describes the method. With --write, the operators that were found right become
the list that the prediction trusts.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from data.operators.traces import LAYOUTS, figures  # noqa: E402
from virtual_gpu import Machine  # noqa: E402

CHECKED = ROOT / "pytest_gpubudget/predict/kernels/checked.py"
A100 = {"capability": (8, 0), "multiprocessors": 108, "kernel_us": 0}
LACKING = re.compile("cusolver|cufft|cusparse|magma", re.IGNORECASE)
TOLERANCE = 0.01
#: The function is named where it is called, so its operators are not to blame.
EXCUSED = {
    "native_group_norm",  # With gradients for its statistics.
    "nn.functional.multi_head_attention_forward",  # With gradients for its weights.
}


@dataclass
class Pass:
    """The forward or the backward pass of one sample."""

    label: str
    is_right: bool
    is_checked: bool
    #: What the prediction names in it, or why it fails.
    named: list
    operators: set
    #: Of the forward pass too.
    causes: set
    #: It waits for the card if, and only if, torch's own warning says so.
    waits_alike: bool


def run_side(path, options, variables):
    """Starts again after an entry that ends the process."""
    path.touch()
    variables = variables | {"PYTHONHASHSEED": "0"}  # Some samples are made from sets.
    worker = Path(__file__).with_name("operators_worker.py")
    command = [sys.executable, worker, path, options.only, options.inputs, options.gradients]
    while True:
        before = path.stat().st_size
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if not done.returncode:
            return {entry["name"]: entry for entry in map(json.loads, path.open())}
        if path.stat().st_size == before:
            sys.exit(done.stderr)


def stem(name):
    return name if name.endswith("__") else name.removesuffix("_")


def operators_in(trace):
    return {stem(event) for event in trace if isinstance(event, str)}


def is_close(real, predicted):
    pairs = zip(figures(real), figures(predicted), strict=True)
    return all(abs(ours - truth) <= TOLERANCE * abs(truth) for truth, ours in pairs)


def passes(real, predicted):
    errors = (row.get("error", "") for rows in real.values() for row in rows)
    lacks_a_library = any(map(LACKING.search, errors))
    for label, rows in real.items():
        can_check, named, causes = not lacks_a_library, [], set()
        ours = predicted.get(label, [{"error": "the sample did not run"}])
        for direction, truth, row in zip(("forward", "backward"), rows, ours, strict=False):
            if "error" in truth:
                break
            operators = operators_in(row.get("trace", ()))
            named = named + row.get("named", [row.get("error")])
            causes = causes | operators
            is_invented = any("cuDNN" in name for name in named)
            can_check &= not (truth["values"] or row.get("values") or is_invented)
            is_right = "error" not in row and is_close(truth["trace"], row["trace"])
            waits_alike = "error" in row or bool(row["waits"]) == bool(truth["waits"])
            title = f"{direction}, {label}"
            yield Pass(title, is_right, can_check, named, operators, causes, waits_alike)


def trusted(everything):
    """Operators that are right in some pass, and that no wrong pass is put down to.

    A wrong pass that no rule names is put down to its operator that is most often in wrong ones,
    unless that one is right nine times out of ten. Such a pass is listed as silent.
    """
    checked = [each for each in everything if each.is_checked]
    found = {name for each in checked if each.is_right for name in each.operators}
    by_a_rule = re.compile(r"(?!aten::|gpubudget::)").match
    wrong = [e for e in checked if not e.is_right and not any(map(by_a_rule, e.named))]
    seen = Counter(name for each in checked for name in each.causes)
    blamed = []
    while silent := [each for each in wrong if each.causes and each.causes <= found]:
        failed = Counter(name for each in silent for name in each.causes)
        worst = max(sorted(failed), key=lambda name: failed[name] / seen[name])
        if failed[worst] < seen[worst] / 10:
            break
        found.remove(worst)
        blamed.append(worst)
    for name in blamed:  # A later one may explain all that it was blamed for.
        if all(each.causes - found - {name} for each in wrong if name in each.causes):
            found.add(name)
    return found


def write(names):
    lines = textwrap.fill(
        " ".join(sorted(names)), 100, initial_indent="    ", subsequent_indent="    "
    )
    CHECKED.write_text(
        '"""The operators that were found right. `benchmarks/operators.py --write` makes this '
        f'file."""\n\n_NAMES = """\n{lines}\n"""\nCHECKED = frozenset(_NAMES.split())\n'
    )


def listing(title, names):
    print(f"\n{title} ({len(names)}):\n{textwrap.fill(', '.join(names), 100)}")


def report(entries, modules):
    checked = {name: [each for each in own if each.is_checked] for name, own in entries.items()}
    wrong = {name: [each for each in own if not each.is_right] for name, own in checked.items()}
    for title, names in (
        ("Operators", entries.keys() - modules),
        ("Modules", modules),
        ("All", entries),
    ):
        judged = [name for name in names if checked[name]]
        right = sum(not wrong[name] for name in judged)
        share = f"{right / max(len(judged), 1):.1%}"
        print(f"{title}: {right} of {len(judged)} within 1% ({share}), ", end="")
        print(f"and {len(names) - len(judged)} that cannot be checked")
    total, missed = (sum(map(len, each.values())) for each in (checked, wrong))
    print(
        f"Passes: {total - missed} of {total}, and {sum(map(len, entries.values())) - total} more"
    )
    silent = [name for name, own in wrong.items() if any(not each.named for each in own)]
    listing("Wrong, and named in the result", [n for n in wrong if wrong[n] and n not in silent])
    listing("Wrong, and silent", silent)
    listing("Cannot be checked", [name for name in entries if not checked[name]])
    ran = [name for name, own in entries.items() if own]
    unlike = [name for name in ran if not all(each.waits_alike for each in entries[name])]
    listing(f"Of {len(ran)} that ran, with a sync too many or too few", unlike)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", default="", metavar="REGEX", help="and list each wrong pass")
    choice.add_argument("--write", action="store_true", help=f"rewrite {CHECKED.name}")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep and reuse the traces")
    for name in ("--inputs", "--gradients"):
        parser.add_argument(name, choices=LAYOUTS, default="own", help="their layout in memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        card = Machine.create(Path(scratch), **A100).environment()
        real = run_side(folder / "real", options, card)
        predicted = run_side(folder / "predicted", options, {"CUDA_VISIBLE_DEVICES": ""})
    entries = {
        name: list(passes(entry["samples"], predicted[name]["samples"]))
        for name, entry in real.items()
        if re.search(options.only, name)
    }
    torchs = {name: own for name, own in entries.items() if real[name]["kind"] != "case"}
    report(torchs, {name for name in torchs if real[name]["kind"] == "module"})
    if options.write:
        write(
            trusted(
                [
                    each
                    for n, own in entries.items()
                    for each in own
                    if each.is_right or n not in EXCUSED
                ]
            )
        )
    for name, own in entries.items() if options.only else ():
        for each in own:
            if each.is_checked and not each.is_right:
                print(name, each.label, *each.named)


if __name__ == "__main__":
    main()
