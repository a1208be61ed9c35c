"""The file that stands for a checkpoint of tensors without data, and telling it from a real one.

A stub is torch's archive with the shapes and without the weights. Its description has another
name than torch looks for, so outside `fake=True` neither torch nor safetensors can load it.
"""

import os
from contextlib import suppress

#: In place of "data.pkl". It is the first name in the archive.
DESCRIPTION = "not-a-checkpoint-saved-by-gpubudget-with-fake=True"
_HEAD_BYTES = 512
_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".distcp", ".gguf", ".onnx"),
    *(".pth.tar", ".pt.tar", ".pt2", ".npz", ".h5"),
)


def _head(path: str) -> bytes:
    with suppress(OSError):
        if os.path.isfile(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                return os.read(descriptor, _HEAD_BYTES)
            finally:
                os.close(descriptor)
    return b""


def is_stub(path: str) -> bool:
    return begins_a_stub(_head(path))


def begins_a_stub(content: bytes) -> bool:
    return content.startswith(b"PK") and DESCRIPTION.encode() in content[:_HEAD_BYTES]


def has_a_checkpoints_name(path: str) -> bool:
    return path.endswith(_SUFFIXES)


def is_real_checkpoint(path: str) -> bool:
    """By its name, or by beginning as torch's archives, pickles and safetensors do."""
    if not (head := _head(path)) or is_stub(path):
        return False
    is_archive = head.startswith(b"PK") and b"data.pkl" in head
    is_pickle = head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05"
    return has_a_checkpoints_name(path) or is_archive or is_pickle or head[8:10] == b'{"'
