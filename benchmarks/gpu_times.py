"""Predicted step times against published ones, and the constants that fit those best.

    python benchmarks/gpu_times.py [--keep FOLDER] [--data FOLDER]    # about ten minutes

Needs timm and transformers. With --keep, steps that are in that folder are not run again.
"""

import argparse
import pickle
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
from gpu_times_fit import Model, Row, sibling_errors
from harness import ROOT, run_pytest, share
from tabulate import tabulate

from pytest_gpubudget.model import cards
from pytest_gpubudget.predict.time import roofline

FOLDS = 5


def record(data, kept):
    """Each row, the plugin's own figure for it, and the range that it gave."""
    expected = sum(len(path.read_text().splitlines()) - 1 for path in data.glob("*.csv"))
    options = ("gpu_times_suite.py", "--gpu-budget")
    run_pytest(ROOT / "benchmarks", *options, GPU_TIMES=data, KEPT=kept, OMP_NUM_THREADS=1)
    found = [pickle.loads(path.read_bytes()) for path in sorted(kept.iterdir())]
    if len(found) != expected:
        sys.exit(f"Only {len(found)} of {expected} steps ran")
    rows = [Row(file, row, cards.find(row["gpu"]), launches) for file, row, launches, *_ in found]
    return rows, np.array([each[3] for each in found]), [each[4] for each in found]


def left_out(rows):
    """The best constants, and each row's time by constants that never saw its family."""
    model, families = Model(rows), sorted({row.family for row in rows})
    # The fused attention of the one GPT has no other row to be fitted to.
    families.remove("gpt2-changes")
    folds = [np.isin([row.family for row in rows], families[n::FOLDS]) for n in range(FOLDS)]
    best, by_fold = model.fits([~fold for fold in folds])
    seconds = model.predict(best)
    for fold, constants in zip(folds, by_fold, strict=True):
        seconds[fold] = model.predict(constants)[fold]
    return best, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data/gpu-times")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        kept = (arguments.keep or Path(folder)).resolve()
        kept.mkdir(exist_ok=True)
        rows, shipped, ranges = record(arguments.data.resolve(), kept)
    if (apart := max(abs(Model(rows).predict(roofline.FITTED) / shipped - 1))) > 0.02:
        sys.exit(f"The fit's copy of the timeline is {apart:.1%} from the plugin's")
    best, unseen = left_out(rows)
    constants = zip(asdict(best).items(), asdict(roofline.FITTED).values(), strict=True)
    print(
        tabulate([(*b, s) for b, s in constants], ("constant", "best", "shipped"), floatfmt=".3g")
    )

    real, files = np.array([row.real_s for row in rows]), np.array([row.file for row in rows])
    timm, language, small = (files == n for n in ("timm", "language-models", "small-batches"))
    timm_rows = [row for row in rows if row.file == "timm"]
    neusight = np.array([float(row.published.get("neusight_ms", "nan")) / 1e3 for row in rows])
    errors = [
        ("timm, families left out", (unseen / real - 1)[timm], (0.08, 0.3)),
        ("timm, as shipped", (shipped / real - 1)[timm], None),
        ("timm, ratios of siblings left out", sibling_errors(timm_rows, unseen[timm]), (0.03, 0.1)),
        ("language models, as shipped", (shipped / real - 1)[language], (0.05, 0.12)),
        ("language models, families left out", (unseen / real - 1)[language], None),
        ("language models, NeuSight", (neusight / real - 1)[language], None),
        ("small batches, as shipped", (shipped / real - 1)[small], None),
    ]
    table, missed = [], []
    for name, values, target in errors:
        found = np.percentile(np.abs(values), [50, 90])
        table.append((name, len(values), *found, target and "{:.0%}, {:.0%}".format(*target)))
        missed += [name] * bool(target and any(found > target))
    print(tabulate(table, ("error", "cases", "median", "90th", "target"), floatfmt=".1%"))

    changes = np.flatnonzero(files == "gpt2-changes")
    saved, predicted = (-np.diff(seconds[changes]) * 1e3 for seconds in (real, shipped))
    names = [rows[n].published["variant"] for n in changes[1:]]
    table = zip(names, saved, predicted, predicted / saved - 1, strict=True)
    formats = ("", ".1f", ".1f", "+.0%")
    print(tabulate(table, ("change", "saved ms", "predicted", "error"), floatfmt=formats))
    print("The GPT's steps, ms:", (real[changes] * 1e3).round(), (shipped[changes] * 1e3).round())
    missed += ["the GPT's changes"] * any(abs(predicted / saved - 1) > 0.2)

    bounds = np.array([(least or 0, most or np.inf) for least, most in ranges])
    print(
        "Real steps within the predicted range:",
        share((bounds.T[0] <= real) & (real <= bounds.T[1])),
    )
    print("Real steps under it, which `step_ms=` could fail wrongly:", share(real < bounds.T[0]))
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
