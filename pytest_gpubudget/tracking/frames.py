"""Telling the user's code from that of libraries."""

import ast
import linecache
import os
import re
import sys
import sysconfig
import traceback
import warnings
from contextlib import suppress
from functools import cache
from types import FrameType, TracebackType

import torch

OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(OWN, TORCH, "<"),
)
#: Its cache may be anywhere.
_INDUCTORS = re.compile(r"\bc[a-z2-7]{51}\.py$")
#: By the name of such a file, and a line of it: the user's line that it comes from, where known.
GENERATED: dict[str, dict[int, tuple[str, int]]] = {}


@cache
def is_users(file: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (is_installed or file.startswith(_LIBRARIES) or _INDUCTORS.search(file))


class _Authors(dict[str, str | None]):
    """By file: "user", "inductor", "pytest" for the one that calls a test, or else None."""

    def __missing__(self, file: str) -> str | None:
        if _INDUCTORS.search(file):
            return self.setdefault(file, "inductor")
        is_runner = file.endswith(os.path.join("_pytest", "python.py"))
        return self.setdefault(file, "pytest" if is_runner else "user" if is_users(file) else None)


AUTHORS = _Authors()


def line_behind(frame: FrameType) -> tuple[str, int] | None:
    """Of a frame whose author is Inductor."""
    return GENERATED.get(os.path.basename(frame.f_code.co_filename), {}).get(frame.f_lineno)


def caller(skipping: tuple[str, ...]) -> str:
    """The file of the innermost frame whose path starts with none of these."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(skipping):
        frame = frame.f_back
    return frame.f_code.co_filename if frame else "<unknown>"


def place(file: str, line: int) -> str:
    with suppress(OSError, ValueError):
        if not (relative := os.path.relpath(file)).startswith(".."):
            return f"{relative}:{line}"
    return f"{os.path.basename(file)}:{line}"


def source(file: str, line: int) -> str:
    linecache.checkcache(file)
    return linecache.getline(file, line).strip()


def nodes_of(text: str) -> list[ast.AST]:
    """Of an imported file's text. There are none if it was edited meanwhile, or is generated."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They were given when the file was imported.
            return list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return []


def users_line(raised: TracebackType | None = None) -> str:
    """`train.py:52: the source`, for the user's innermost frame in a traceback, or else here."""
    # A list of the frames would be a cycle through this one, and keep their tensors alive.
    frames = traceback.walk_tb(raised) if raised else traceback.walk_stack(sys._getframe(1))
    places = [(frame.f_code.co_filename, line) for frame, line in frames][:: 1 if raised else -1]
    file, line = ([each for each in places if is_users(each[0])] or places)[-1]
    return f"{place(file, line)}: {source(file, line)}"
