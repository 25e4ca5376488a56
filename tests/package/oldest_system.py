"""What check_wheel.sh runs under the oldest loader. It first makes sure of where it runs."""

import os
import sys
from pathlib import Path

import numpy as np

import isobit

assert sys.version_info[:2] == (3, 10)
assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
mapped = {Path(line.split()[-1]).name for line in Path("/proc/self/maps").read_text().splitlines()}
assert {name for name in mapped if name.startswith("libstdc++")} == {"libstdc++.so.6.0.24"}

kernel = isobit.kernel("kernel k(x: f32[N]) -> (y: f32[N]) { y[i] = x[i] * 0.1 + 2.0 }")
x = np.linspace(-9, 9, 1000, dtype=np.float32)
expected = x * np.float32(0.1) + np.float32(2)
assert kernel(x).tobytes() == kernel.reference(x).tobytes() == expected.tobytes()
assert isobit.stats()["compiles"] == 1

# An exception crosses from the library to the extension through the old unwinder.
try:
    isobit.kernel("kernel k(")
except isobit.CompileError:
    print("A kernel ran on Python 3.10, glibc 2.28 and the C++ runtime of GCC 7.")
else:
    sys.exit("Wrong text was accepted.")
