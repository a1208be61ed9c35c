"""Another program on the card: `neighbour.py BYTES IS_BUSY`. It ends when its input does."""

import ctypes
import select
import sys

KERNEL_US = 20_000
#: Kernels are queued this far ahead, so that the card stays busy when the host is slow.
KERNELS_AHEAD = 10
BLOCKING_SYNC = 1


def main(size_bytes: int, is_busy: bool) -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    if error := cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size_bytes)):
        print(f"CUDA error {error}")
        return

    def launch(event: ctypes.c_void_p) -> None:
        cuda.virtual_gpu_launch(KERNEL_US)
        cuda.cudaEventRecord(event, None)

    events = [ctypes.c_void_p() for _ in range(KERNELS_AHEAD if is_busy else 0)]
    for event in events:
        cuda.cudaEventCreateWithFlags(ctypes.byref(event), BLOCKING_SYNC)
        launch(event)
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], 0 if is_busy else None)[0]:
        for event in events:
            cuda.cudaEventSynchronize(event)
            launch(event)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "1")
