"""Compiles the device's backend, once for each PyTorch and each version of its source."""

import hashlib
import os
import subprocess
from pathlib import Path

import torch
from torch.utils import cpp_extension

SOURCE = Path(__file__).with_name("backend.cpp")
CACHE = Path(__file__).parents[2] / ".pytest_cache" / "fake_gpu"


class BuildFailed(Exception):
    pass


def built_library():
    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch.__version__} {torch.__file__}".encode()).hexdigest()
    library = CACHE / f"{key[:16]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")  # so that no other process loads half a file
        command = ["g++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", SOURCE, "-o", unfinished]
        command += [f"-I{folder}" for folder in cpp_extension.include_paths()]
        command += [f"-L{folder}" for folder in cpp_extension.library_paths()] + ["-ltorch_cpu", "-lc10"]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            details = getattr(error, "stderr", str(error))[-2000:]
            raise BuildFailed(f"g++ could not build the fake GPU: {details}") from None
        unfinished.replace(library)
    return library
