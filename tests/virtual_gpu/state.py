"""The structures of src/machine.h, field for field."""

from __future__ import annotations

import mmap
from ctypes import Structure, c_char, c_int64, c_uint64, sizeof
from pathlib import Path

MAX_CARDS, MAX_CONTEXTS, MAX_SCRIPTED, KEPT_PERIODS = 16, 128, 8, 64


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Fault(Structure):
    _fields_ = (("call", c_char * 32), ("code", c_int64))


class ListedProcess(Structure):
    _fields_ = (("pid", c_int64), ("bytes", c_uint64))


class Card(Structure):
    _fields_ = (
        *_fields(c_char * 96, "uuid alias name"),
        *_fields(c_int64, "parent major minor multiprocessors"),
        *_fields(c_uint64, "total_bytes used_bytes context_bytes"),
        *_fields(c_int64, "kernel_us collective_us"),
        *_fields(c_int64, "sm_clock_mhz max_sm_clock_mhz memory_clock_mhz"),
        ("throttle_bits", c_uint64),
        *_fields(c_int64, "utilization_percent exclusive no_kernel_image most_contexts"),
        ("processes", ListedProcess * MAX_SCRIPTED),
        ("errors", Fault * MAX_SCRIPTED),
    )


class Period(Structure):
    _fields_ = _fields(c_int64, "number busy_ns")


class Tenant(Structure):
    _fields_ = (
        *_fields(c_int64, "pid card"),
        ("bytes", c_uint64),
        *_fields(c_int64, "kernels busy_until_ns"),
        ("periods", Period * KEPT_PERIODS),
    )


class State(Structure):
    _fields_ = (
        *_fields(c_int64, "card_count pid_offset driver_too_old spin"),
        ("errors", Fault * MAX_SCRIPTED),
        ("cards", Card * MAX_CARDS),
        ("tenants", Tenant * MAX_CONTEXTS),
    )


def create(path: Path) -> None:
    path.write_bytes(bytes(sizeof(State)))


def attach(path: Path) -> State:
    """Every process of the machine sees a change to the result at once."""
    with path.open("r+b") as file:
        return State.from_buffer(mmap.mmap(file.fileno(), sizeof(State)))
