"""The virtual GPU does what its README says. Only what needs torch pays for importing it."""

import subprocess
import sys
import textwrap
import time

import pytest
from virtual_gpu import MIB

PRELUDE = """
import ctypes, os, time
import pynvml as nvml
import virtual_gpu
from virtual_gpu import MIB

machine = virtual_gpu.current()
cuda = ctypes.CDLL("libcuda.so.1")
nvml.nvmlInit()
card = nvml.nvmlDeviceGetHandleByIndex(0)

def malloc(mib):
    return cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(mib * MIB))

def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
"""


@pytest.fixture
def run(tmp_path):
    """Runs code in a child, which makes its own assertions."""

    def run(code, launcher=()):
        script = tmp_path / "child.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        command = [sys.executable, *launcher, script]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def test_any_card_holds_a_tensor(gpu):
    code = "import torch; x = torch.arange(4).cuda(); print(x.tolist(), x.device)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"[0, 1, 2, 3] cuda:0\n"


def test_time_streams_and_graphs(virtual_gpu, run):
    virtual_gpu(cards=2, kernel_us=100_000)
    run("""
        import torch
        x = torch.empty(8, device="cuda")

        def milliseconds(work):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            x.neg_()  # The card is behind the host from here on, so the host's speed cannot show.
            start.record(); work(); end.record()
            assert not end.query()
            end.synchronize()
            return round(start.elapsed_time(end))

        x.neg_().add_(1).cpu()
        assert torch.cuda.current_stream().query()
        assert milliseconds(lambda: x.add_(1).add_(1)) == 200
        assert milliseconds(lambda: torch.cuda._sleep(1980 * 150_000)) == 150

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.add_(1).add_(1).add_(1)
        assert milliseconds(graph.replay) == 300

        machine.set(sm_clock_mhz=990, throttle_bits=0x4)
        assert milliseconds(lambda: x.add_(1)) == 200
        assert nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM) == 990
        assert nvml.nvmlDeviceGetMaxClockInfo(card, nvml.NVML_CLOCK_SM) == 1980
        assert nvml.nvmlDeviceGetCurrentClocksEventReasons(card) == 0x4
        machine.set(kernel_us=10)

        event = torch.cuda.Event()
        event.record()
        elsewhere = torch.cuda.Stream(1).cuda_stream
        invalid_handle = 400
        assert cuda.cudaEventRecord(event, ctypes.c_void_p(elsewhere)) == invalid_handle
        cuda.cudaGetLastError()

        def synchronize_in_a_capture():
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                assert "not permitted when stream is capturing" in error_of(torch.cuda.synchronize)
        assert "previous error during capture" in error_of(synchronize_in_a_capture)
    """)


def test_memory_libraries_and_an_assert(virtual_gpu, run):
    machine = virtual_gpu(total_bytes=4096 * MIB)
    machine.neighbour(1000)
    run("""
        import torch
        from torch import nn
        assert torch.cuda.mem_get_info()[0] == (4096 - 1000 - 2 * 520) * MIB
        assert torch.cuda.mem_get_info()[0] == nvml.nvmlDeviceGetMemoryInfo(card).free
        assert "OutOfMemoryError" in error_of(lambda: torch.empty(600 * MIB, device="cuda"))

        x = torch.empty(8, 8, device="cuda")
        machine.set(used_bytes=torch.cuda.mem_get_info()[0])
        assert "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED" in error_of(lambda: x @ x)
        machine.set(used_bytes=0)

        def peak_mib(layer, x):
            torch.cuda.reset_peak_memory_stats()
            layer(x)
            return torch.cuda.max_memory_allocated() / MIB

        torch.backends.cudnn.benchmark = True
        convolution = nn.Conv2d(16, 16, 1).cuda()
        small, large = (torch.empty(n, 16, 64, 64, device="cuda") for n in (8, 16))
        assert 512 * 2 < peak_mib(convolution, small) < 512 * 2 + 16
        assert 64 * 4 < peak_mib(convolution, large) < 64 * 4 + 16  # 512 times does not fit.
        assert peak_mib(convolution, large) < 16

        nn.BatchNorm2d(16).cuda()(small).sum().backward()
        nn.LSTM(8, 16, num_layers=2, bidirectional=True).cuda()(x)[0].sum().backward()
        heads = small.half().requires_grad_()
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
            nn.functional.scaled_dot_product_attention(heads, heads, heads).sum().backward()

        virtual_gpu.device_assert()
        for call in (torch.cuda.synchronize, x.neg, x.cpu, torch.cuda.synchronize):
            assert "device-side assert triggered" in error_of(call)
    """)
    assert (len(machine.contexts()), machine.most_contexts()) == (1, 2)


def test_ranks_train_and_agree(virtual_gpu, run):
    machine = virtual_gpu(cards=2, collective_us=50_000)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    code = """
        import torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).cuda())
        for _ in range(3):
            model(torch.empty(8, 512, device="cuda")).sum().backward()

        total = torch.tensor([rank + 1]).cuda()
        work = dist.all_reduce(total, async_op=True)
        assert not work.is_completed()
        work.wait()
        assert total.item() == 3

        one_card = dist.new_group()
        assert "Duplicate GPU" in error_of(lambda: dist.all_reduce(total.to(0), group=one_card))
        dist.destroy_process_group()
    """
    run(code, [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"])
    assert (machine.most_contexts(0), machine.most_contexts(1)) == (2, 1)


def test_only_a_busy_neighbour_shows_as_busy_and_takes_time(virtual_gpu, run):
    machine = virtual_gpu(pid_offset=1_000_000)
    idle, busy = machine.neighbour(100), machine.neighbour(busy=True)
    time.sleep(0.4)
    run(f"""
        listed = nvml.nvmlDeviceGetComputeRunningProcesses(card)
        sizes = {{each.pid - 1_000_000: each.usedGpuMemory / MIB for each in listed}}
        assert sizes == {{{idle.pid}: 620, {busy.pid}: 520}}
        (sample,) = nvml.nvmlDeviceGetProcessUtilization(card, 0)
        assert sample.pid == {busy.pid} + 1_000_000 and sample.smUtil > 0
        assert nvml.nvmlDeviceGetUtilizationRates(card).gpu > 90

        start = time.monotonic()
        cuda.virtual_gpu_launch(100_000)
        cuda.cudaDeviceSynchronize()
        assert time.monotonic() - start >= 0.2
    """)
    busy.kill()
    busy.wait()
    run("""
        assert nvml.nvmlDeviceGetUtilizationRates(card).gpu == 0
        assert "NotFound" in error_of(lambda: nvml.nvmlDeviceGetProcessUtilization(card, 0))
        assert nvml.nvmlDeviceGetMemoryInfo(card).used == 620 * MIB
    """)


def test_an_exclusive_card_takes_one_context_until_it_is_reset(virtual_gpu, run):
    virtual_gpu(exclusive=True)
    run("""
        assert nvml.nvmlDeviceGetComputeMode(card) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
        assert malloc(10) == 0
        assert "CUDA error 46" in error_of(machine.neighbour)
        assert cuda.cuDevicePrimaryCtxReset(0) == 0
        machine.neighbour()
        assert malloc(10) == 46
        machine.close()
        assert malloc(10) == 0 and machine.most_contexts() == 1
    """)


@pytest.mark.parametrize("by_uuid", [False, True])
def test_only_cuda_honours_visible_devices_and_a_fork_cannot_use_it(
    virtual_gpu, run, monkeypatch, by_uuid
):
    machine = virtual_gpu(cards=3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", machine.uuids[2][:12] if by_uuid else "2,7,1")
    run("""
        count = ctypes.c_int()
        assert cuda.cudaGetDeviceCount(ctypes.byref(count)) == 0
        assert (count.value, nvml.nvmlDeviceGetCount()) == (1, 3)
        assert malloc(10) == 0
        assert [len(machine.contexts(number)) for number in range(3)] == [0, 0, 1]
        if not os.fork():
            os._exit(malloc(10))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
    """)


def test_a_driver_that_is_too_old(virtual_gpu, run):
    virtual_gpu(driver_too_old=True)
    run("""
        import torch
        assert nvml.nvmlDeviceGetCount() == 1 and not torch.cuda.is_available()
        assert "too old (found version 12020)" in error_of(torch.cuda.init)
    """)


def test_a_card_that_torch_was_not_compiled_for(virtual_gpu, run):
    virtual_gpu(no_kernel_image=True)
    run("""
        import torch
        x = torch.empty(8, device="cuda")
        assert "no kernel image is available" in error_of(x.neg)
    """)
