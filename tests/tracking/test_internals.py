"""torch's private API is used in one module, which says what a new torch has moved."""

import ast
import re
from pathlib import Path

import torch

from pytest_gpubudget.tracking import internals

PACKAGE = Path(internals.__file__).parents[1]
OTHERS = [path for path in PACKAGE.rglob("*.py") if path.name != "internals.py"]


def test_this_torch_has_moved_nothing():
    assert list(internals.moved()) == []


def test_what_has_moved_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_has_storage")
    monkeypatch.delattr(torch.nn.Module, "_wrapped_call_impl")
    assert set(internals.moved()) == {"torch._C._has_storage", "torch.nn.Module._wrapped_call_impl"}


def test_every_name_that_is_used_is_listed():
    text = "".join(path.read_text() for path in OTHERS)
    used = set(re.findall(r"\binternals\.(\w+)", text))
    used |= set(re.findall(r'\binternals\.(?:find|place|replaced|is_imported)\(\s*"(\w+)"', text))
    assert len(used) > 50 and used <= internals._PLACES.keys() | vars(internals).keys()


def test_no_other_module_names_a_private_part_of_torch():
    members = {name for _, name in internals._PLACES.values() if name.startswith("_")}
    found = []
    for path in OTHERS:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                name = ast.unparse(node)
                is_own = name.startswith(("self.", "torch.ops."))
                is_private = re.match(r"torch(\.\w+)*\._[^_]", name) or node.attr in members
                found += [f"{path.name}: {name}"] if is_private and not is_own else []
            elif isinstance(node, ast.Import | ast.ImportFrom):
                text = ast.unparse(node)
                is_private = re.match(r"(from|import) torch\b.*[. ]_[^_]", text)
                found += [f"{path.name}: {text}"] if is_private else []
    assert found == []
