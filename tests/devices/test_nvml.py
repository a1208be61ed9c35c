"""The real pynvml binding against the virtual GPU's NVML, a process for each scenario."""

import json
import os
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import pynvml
import pytest
from virtual_gpu import MIB, NOT_AVAILABLE, NVML_LIBRARY, SELF, Gpu, Machine

from pytest_gpubudget.model.measurement import GpuStatus

FIGURES = {f.name for f in fields(GpuStatus)} - {"unavailable"}
CLOCKS = {"sm_clock_mhz", "memory_clock_mhz", "throttling"}
MEMORY = {"used_bytes", "total_bytes"}
OTHERS = {"other_processes", "other_processes_bytes"}
PROCESSES = {"process_bytes", *OTHERS}

# Above Linux's largest PID, so never the PID of the process under test.
STRANGER, WORKER = 5_000_001, 5_000_002

UUID = "bbbbbbbb-0000-0000-0000-000000000002"
NEIGHBOUR = Gpu("GPU-aaaaaaaa-0000-0000-0000-000000000001", processes={SELF: 1 * MIB})
CARD = Gpu(
    f"GPU-{UUID}",
    total_bytes=81920 * MIB,
    used_bytes=9000 * MIB,
    utilization_percent=87,
    sm_clock_mhz=1980,
    memory_clock_mhz=2619,
    processes={SELF: 5000 * MIB, STRANGER: 3000 * MIB, WORKER: 700 * MIB},
)

SLICE_UUID = "cccccccc-0000-0000-0000-000000000004"
OTHER_SLICE = Gpu("MIG-cccc0000-0000-0000-0000-000000000003", processes={STRANGER: 64 * MIB})
SLICE = Gpu(
    f"MIG-{SLICE_UUID}",
    alias=f"MIG-GPU-{UUID}/2/0",
    total_bytes=9728 * MIB,
    used_bytes=420 * MIB,
    processes={SELF: 400 * MIB},
)
SLICE_IN_CONTAINER = replace(SLICE, processes={WORKER: 400 * MIB})

PRELUDE = """
import dataclasses, json, os, sys
import pynvml
from pytest_gpubudget.devices.cuda.nvml import Driver
def show(status):
    print(json.dumps(dataclasses.asdict(status)))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nvml")


def environment(folder, *cards, driver=580, **knobs):
    return Machine.create(folder, cards, **knobs).environment(cuda=False, driver=driver)


def run(code, variables):
    """Run `code` in a new process, and return each status that it shows."""
    env = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"} | variables
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + code],
        env=env,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    statuses = [GpuStatus(**json.loads(line)) for line in done.stdout.splitlines()]
    for status in statuses:
        assert set(status.unavailable) == {n for n in FIGURES if getattr(status, n) is None}
        assert all(status.unavailable.values())
    return statuses


def read(folder, card=CARD, *, uuid=UUID, family=(), visible=None, **knobs):
    variables = environment(folder, NEIGHBOUR, card, **knobs)
    if visible is not None:
        variables["CUDA_VISIBLE_DEVICES"] = visible
    code = f"card = Driver({uuid!r}); show(card.status({family!r}))"
    (status,) = run(code, variables)
    return status


def sliced(*slices, **changes):
    return replace(CARD, slices=slices, **changes)


def assert_missing(status, names, because):
    assert set(status.unavailable) == names
    assert all(because in reason for reason in status.unavailable.values()), status.unavailable


def test_every_figure(folder):
    assert read(folder) == GpuStatus(
        process_bytes=5000 * MIB,
        used_bytes=9000 * MIB,
        total_bytes=81920 * MIB,
        utilization_percent=87,
        sm_clock_mhz=1980,
        memory_clock_mhz=2619,
        throttling=[],
        other_processes=2,
        other_processes_bytes=3700 * MIB,
    )


def test_imports_neither_torch_nor_pytest():
    run("assert not {'torch', 'pytest'} & set(sys.modules)", {})


@pytest.mark.parametrize("visible", ["1", "1,0", "0,1", CARD.uuid])
def test_the_uuid_picks_the_card_whatever_the_order(folder, visible):
    assert read(folder, visible=visible).process_bytes == 5000 * MIB
    assert read(folder, uuid=NEIGHBOUR.uuid, visible=visible).process_bytes == 1 * MIB


@pytest.mark.parametrize("uuid", ["dddddddd-0000-0000-0000-000000000009", "", "1"])
def test_an_unknown_uuid_reads_no_other_card(folder, uuid):
    assert_missing(read(folder, uuid=uuid), FIGURES, f"no GPU with the UUID {uuid!r}")


def test_each_status_is_read_afresh(folder):
    grown = {"processes": {SELF: 6000 * MIB}}
    lost = {"errors": {"*": pynvml.NVML_ERROR_GPU_IS_LOST}}
    first, second, third = run(
        f"import virtual_gpu; card = Driver({UUID!r})\n"
        f"for change in [{{}}, {grown!r}, {lost!r}]:\n"
        "    virtual_gpu.current().set(**change); show(card.status())",
        environment(folder, CARD),
    )
    assert (first.process_bytes, second.process_bytes) == (5000 * MIB, 6000 * MIB)
    assert_missing(third, FIGURES, "lost contact")


class TestProcesses:
    def test_the_family_is_neither_this_process_nor_another(self, folder):
        status = read(folder, family=[WORKER])
        assert status.process_bytes == 5000 * MIB
        assert (status.other_processes, status.other_processes_bytes) == (1, 3000 * MIB)

    def test_being_alone_is_a_known_zero(self, folder):
        status = read(folder, replace(CARD, processes={SELF: MIB}))
        assert (status.other_processes, status.other_processes_bytes) == (0, 0)

    @pytest.mark.parametrize("listed", [{STRANGER: 500 * MIB}, {}], ids=["host-pids", "empty"])
    def test_a_container_hides_which_process_is_which(self, folder, listed):
        assert_missing(read(folder, replace(CARD, processes=listed)), PROCESSES, "container")

    @pytest.mark.parametrize("size", [0, NOT_AVAILABLE])
    def test_hidden_sizes_leave_the_count(self, folder, size):
        status = read(folder, replace(CARD, processes={SELF: size, STRANGER: size}))
        assert_missing(status, {"process_bytes", "other_processes_bytes"}, "WSL")
        assert status.other_processes == 1

    def test_a_partial_sum_is_not_reported(self, folder):
        card = replace(CARD, processes={SELF: MIB, WORKER: MIB, STRANGER: NOT_AVAILABLE})
        assert_missing(read(folder, card), {"other_processes_bytes"}, "per process")


@pytest.mark.parametrize(
    ("bits", "names"),
    [
        (0x1 | 0x2 | 0x100 | 0x200 | 0x400, []),
        (0x4, ["power cap"]),
        (0x1 | 0x8 | 0x40, ["hardware slowdown", "hardware thermal slowdown"]),
        (0x20 | 1 << 40, ["software thermal slowdown", "driver reason 0x10000000000"]),
    ],
)
def test_throttling(folder, bits, names):
    assert read(folder, replace(CARD, throttle_bits=bits)).throttling == names


class TestFailures:
    def test_no_library(self, tmp_path):
        # An unloadable file ends the loader's search, even where a real driver is installed.
        (tmp_path / NVML_LIBRARY).touch()
        (status,) = run(f"show(Driver({UUID!r}).status())", {"LD_LIBRARY_PATH": str(tmp_path)})
        assert_missing(status, FIGURES, "libnvidia-ml")

    @pytest.mark.parametrize(
        ("call", "code", "missing", "because"),
        [
            ("Init", "DRIVER_NOT_LOADED", FIGURES, "not loaded"),
            ("Init", "LIB_RM_VERSION_MISMATCH", FIGURES, "different versions"),
            ("HandleByUUID", "NO_PERMISSION", FIGURES, "permission"),
            ("HandleByUUID", "GPU_IS_LOST", FIGURES, "lost contact"),
            ("MemoryInfo", "NOT_SUPPORTED", MEMORY, "does not report"),
            ("UtilizationRates", "UNKNOWN", {"utilization_percent"}, "Unknown Error"),
            ("ClockInfo", "NOT_SUPPORTED", CLOCKS - {"throttling"}, "does not report"),
            ("Reasons", "NO_PERMISSION", {"throttling"}, "permission"),
            ("Processes", "NO_PERMISSION", PROCESSES, "permission"),
            ("MigMode", "NOT_SUPPORTED", set(), ""),
            ("MigMode", "NO_PERMISSION", FIGURES - CLOCKS, "permission"),
            ("Shutdown", "UNKNOWN", set(), ""),
        ],
    )
    def test_a_failed_call_costs_only_its_figures(self, folder, call, code, missing, because):
        errors = {call: getattr(pynvml, f"NVML_ERROR_{code}")}
        assert_missing(read(folder, errors=errors), missing, because)

    def test_an_error_code_newer_than_the_binding(self, folder):
        assert_missing(read(folder, errors={"MemoryInfo": 777}), MEMORY, "777")

    def test_impossible_zeros_are_unknown_and_an_idle_card_is_not(self, folder):
        card = replace(CARD, total_bytes=0, used_bytes=0, sm_clock_mhz=0, utilization_percent=0)
        status = read(folder, card)
        assert_missing(status, MEMORY | {"sm_clock_mhz"}, "does not report")
        assert status.utilization_percent == 0

    def test_a_broken_binding(self, folder):
        code = f"del pynvml.nvmlDeviceGetMemoryInfo; show(Driver({UUID!r}).status())"
        (status,) = run(code, environment(folder, CARD))
        assert_missing(status, MEMORY, "nvidia-ml-py")


class TestOldDrivers:
    def test_older_names_give_the_same_figures(self, folder):
        card = replace(CARD, throttle_bits=0x4)
        assert read(folder, card, driver=470) == read(folder, card)

    def test_no_usable_process_list(self, folder):
        assert_missing(read(folder, driver=440), PROCESSES, "too old")

    def test_misaligned_process_entries_are_not_counted(self, folder):
        status = read(folder, driver=535)
        assert_missing(status, OTHERS, "without a process ID")
        assert status.process_bytes == 5000 * MIB


class TestMig:
    @pytest.mark.parametrize("uuid", [SLICE_UUID, SLICE.uuid, UUID], ids=["bare", "full", "card"])
    def test_memory_is_the_slices_and_clocks_are_the_cards(self, folder, uuid):
        status = read(folder, sliced(OTHER_SLICE, SLICE, throttle_bits=0x4), uuid=uuid)
        assert_missing(status, {"utilization_percent"}, "MIG slice")
        assert (status.total_bytes, status.used_bytes) == (9728 * MIB, 420 * MIB)
        assert (status.process_bytes, status.other_processes) == (400 * MIB, 0)
        assert (status.sm_clock_mhz, status.throttling) == (1980, ["power cap"])

    def test_a_card_that_may_not_be_read(self, folder):
        card = sliced(SLICE, errors={"*": pynvml.NVML_ERROR_NO_PERMISSION})
        status = read(folder, card, uuid=SLICE_UUID)
        assert set(status.unavailable) == CLOCKS | {"utilization_percent"}
        assert "permission" in status.unavailable["throttling"]

    @pytest.mark.parametrize(
        "visible", [SLICE.uuid, SLICE.uuid[:12], SLICE.alias, f"{NEIGHBOUR.uuid},{SLICE.uuid}"]
    )
    def test_cuda_visible_devices_names_the_slice(self, folder, visible):
        status = read(folder, sliced(OTHER_SLICE, SLICE_IN_CONTAINER), visible=visible)
        assert status.total_bytes == SLICE.total_bytes

    def test_where_the_process_runs_beats_a_variable_changed_since(self, folder):
        status = read(folder, sliced(OTHER_SLICE, SLICE), visible=OTHER_SLICE.uuid)
        assert status.total_bytes == SLICE.total_bytes

    def test_the_only_slice_within_reach(self, folder):
        forbidden = replace(OTHER_SLICE, errors={"*": pynvml.NVML_ERROR_NO_PERMISSION})
        status = read(folder, sliced(forbidden, SLICE_IN_CONTAINER))
        assert status.total_bytes == SLICE.total_bytes

    @pytest.mark.parametrize("visible", [None, "1", "MIG-cccc"])
    def test_the_card_never_stands_in_for_an_unknown_slice(self, folder, visible):
        status = read(folder, sliced(OTHER_SLICE, SLICE_IN_CONTAINER), visible=visible)
        assert_missing(status, FIGURES - CLOCKS, "CUDA_VISIBLE_DEVICES")


def test_a_torch_without_cuda_beside_a_gpu_is_a_usage_error(suite, folder):
    torch = pytest.importorskip("torch")
    if torch.backends.cuda.is_built():
        pytest.skip("this torch has CUDA")
    suite.write("@pytest.mark.gpu_budget(mb=9)\ndef test_it(): mib(1)")
    variables = environment(folder, CARD)
    result = suite.check(device="auto", fresh=True, **variables)
    assert result.ret == pytest.ExitCode.USAGE_ERROR and "built without CUDA" in result.text
