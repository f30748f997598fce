"""Regions and DLPack against real PyTorch, NumPy and CuPy. It needs a GPU.

usage: python3 test_interop.py PATH/TO/liballcomm_bridge.so
"""

import ctypes
import subprocess
import sys
import unittest
import weakref
from typing import Any

import numpy
import torch

bridge = ctypes.PyDLL(sys.argv.pop(1))
bridge.export_region.restype = bridge.import_tensor.restype = ctypes.c_void_p
bridge.live_handle.restype = ctypes.c_bool
python = ctypes.pythonapi
python.PyCapsule_New.restype = ctypes.py_object
python.PyCapsule_GetPointer.restype = ctypes.c_void_p

HOST = 1
DEVICE = 2
"""DLPack's numbers for the two kinds of memory."""

NAMES = {False: b"dltensor", True: b"dltensor_versioned"}
USED = {versioned: b"used_" + name for versioned, name in NAMES.items()}
NUMBERS = numpy.arange(16, dtype=numpy.float32).reshape(4, 4)

CUPY = """
import base64, sys, cupy
address = cupy.cuda.runtime.ipcOpenMemHandle(base64.b64decode(sys.argv[1]))
memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 72, None), 8)
print(cupy.ndarray(16, cupy.float32, memory).get().tolist())
"""


class Ours:
    """Our region, as a producer of the DLPack protocol."""

    def __init__(self, memory: int, *, versioned: bool) -> None:
        self.memory = memory
        self.versioned = versioned

    def __dlpack_device__(self) -> tuple[int, int]:
        return (self.memory, 0)

    def __dlpack__(self, **_: object) -> object:
        pointer = ctypes.c_void_p(bridge.export_region(self.memory, self.versioned))
        return python.PyCapsule_New(pointer, NAMES[self.versioned], None)


def handle() -> str | None:
    text = ctypes.create_string_buffer(88)
    return text.raw.decode() if bridge.live_handle(text) else None


def take(array: Any, versioned: bool) -> tuple[int, list[float]]:
    """Gives us `array`, and returns the address and the values that we saw."""
    capsule = ctypes.py_object(array.__dlpack__(max_version=(1, 0) if versioned else None))
    pointer = ctypes.c_void_p(python.PyCapsule_GetPointer(capsule, NAMES[versioned]))
    python.PyCapsule_SetName(capsule, USED[versioned])
    values = (ctypes.c_float * 16)()
    return bridge.import_tensor(pointer, versioned, values), list(values)


class Interop(unittest.TestCase):
    def test_they_read_ours(self) -> None:
        for versioned in (False, True):
            tensor = torch.from_dlpack(Ours(DEVICE, versioned=versioned))
            self.assertEqual((tensor.is_cuda, tensor.tolist()), (True, NUMBERS.tolist()))
            self.assertIsNotNone(handle())
            del tensor
            self.assertIsNone(handle())
            for library in (numpy, torch):
                array = library.from_dlpack(Ours(HOST, versioned=versioned))
                self.assertEqual(array.tolist(), NUMBERS.tolist())

    def test_we_read_theirs_in_place(self) -> None:
        for versioned in (False, True):
            for device in ("cpu", "cuda"):
                tensor = torch.arange(-4.0, 16.0, device=device)[4:].reshape(4, 4)
                torch.cuda.synchronize()
                self.assertEqual(take(tensor, versioned), (tensor.data_ptr(), list(range(16))))
            array = NUMBERS.copy()
            self.assertEqual(take(array, versioned), (array.ctypes.data, list(range(16))))
            alive = weakref.ref(array)
            del array
            self.assertIsNone(alive())

    def test_another_process_opens_our_handle_and_sees_a_write(self) -> None:
        tensor = torch.from_dlpack(Ours(DEVICE, versioned=True))
        tensor += 1
        torch.cuda.synchronize()
        seen = subprocess.check_output([sys.executable, "-c", CUPY, str(handle())], text=True)
        self.assertEqual(seen.strip(), str((NUMBERS.ravel() + 1).tolist()))


if __name__ == "__main__":
    unittest.main(failfast=True)
