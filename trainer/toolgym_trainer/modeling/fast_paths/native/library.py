"""Compiling this folder's C, and checking what is passed to it.

A decoding step has about fifty small operations in each layer, and torch takes longer to start one than to
do it. torch.compile would take minutes over what the system's compiler does here in a second.
"""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from toolgym.errors import InfrastructureError

# Sums may be reordered, to be vectorised. -ffast-math would also lose NaNs, which tell of divergence.
# Unroll-and-jam takes sums out of their registers, and makes attention three times as slow.
_FLAGS = (
    "-O3 -march=native -fopenmp -shared -fPIC -funroll-loops -fno-loop-unroll-and-jam -fno-strict-aliasing "
    "-fassociative-math -fno-signed-zeros -fno-trapping-math -fno-math-errno"
)
_COMPILE_SECONDS = 60


def can_compile() -> bool:
    """On Linux, GCC's OpenMP is torch's too, so the two share their threads."""
    return sys.platform == "linux" and shutil.which("gcc") is not None


def compiled(
    name: str, dtype: torch.dtype, functions: Mapping[str, tuple[int, int, int]], **constants: int
) -> ctypes.CDLL:
    """Each of `functions` takes so many addresses, then whole numbers, and then real ones."""
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"the kernels do not take {dtype}")
    constants["BFLOAT16"] = int(dtype == torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name(f"{name}.c"), f"{folder}/{name}.so"
        defines = (f"-D{constant}={value:d}" for constant, value in constants.items())
        command = ["gcc", *_FLAGS.split(), *defines, str(source), "-o", built, "-lm"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_SECONDS, check=False)
        if done.returncode:
            raise InfrastructureError(f"gcc failed: {done.stderr}")
        library = ctypes.CDLL(built)
    for function, counts in functions.items():
        kinds = zip((ctypes.c_void_p, ctypes.c_int64, ctypes.c_double), counts, strict=True)
        getattr(library, function).argtypes = [kind for kind, count in kinds for _ in range(count)]
    return library


def address(tensor: Tensor, dtype: torch.dtype = torch.float32, count: int | None = None) -> int:
    """C would read whatever lay there."""
    if tensor.dtype != dtype or not tensor.is_contiguous() or count not in (None, tensor.numel()):
        raise ValueError(f"a kernel needs {count} contiguous {dtype}, not {tensor.shape} of {tensor.dtype}")
    return tensor.data_ptr()
