"""Compiling generated C strictly, and calling it."""

import ctypes
import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow"]
# All that a compiler may be allowed: fused multiply-adds, reciprocals, and the assumption that there is no NaN
RECKLESS = ["-O3", "-ffast-math", "-ffp-contract=fast", "-march=native"]
_libraries = itertools.count()  # a path that was loaded before would not be loaded again


def run_compiler(*arguments):
    done = subprocess.run(["cc", *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def library(folder, sources=("net.c",), options=()):
    path = folder / f"library{next(_libraries)}.so"
    paths = [folder / source for source in sources]
    if "-ffast-math" in options:  # linking with it would set this whole process to flush small floats to zero
        (source,) = paths
        run_compiler(*STRICT, *options, "-fPIC", "-c", source, "-o", path.with_suffix(".o"))
        paths, options = [path.with_suffix(".o")], ()
    run_compiler(*STRICT, *options, "-shared", "-fPIC", "-I", folder, *paths, "-lm", "-o", path)
    return ctypes.CDLL(str(path))


def pointer(array):
    return array.ctypes.data_as(ctypes.c_void_p)


def apply(function, rows, size, dtype):
    """`function(row, result)` for each row. Each result must be written whole, and nothing after it."""
    results = []
    for row in rows:
        attempts = [np.full(size + 8, filling, dtype) for filling in (85, 42)]
        for result in attempts:
            function(pointer(np.ascontiguousarray(row)), pointer(result))
        assert attempts[0][:size].tobytes() == attempts[1][:size].tobytes()
        assert (attempts[0][size:] == 85).all()
        results.append(attempts[0][:size])
    return np.stack(results)


def macro(folder, name, header="net.h"):
    """The last definition, which is the one without a condition."""
    return int(re.findall(rf"#define {name} (\d+)", (folder / header).read_text())[-1])


def flat(batches):
    """Several outputs, one after another for each input."""
    return np.concatenate([np.asarray(rows).reshape(len(rows), -1) for rows in batches], axis=1)


def as_structs(batches):
    """For each input, the bytes of a C structure with an array for each batch."""
    members = [(f"member{index}", rows.dtype, (rows[0].size,)) for index, rows in enumerate(batches)]
    structs = np.zeros(len(batches[0]), np.dtype(members, align=True))
    for (name, _, _), rows in zip(members, batches):
        structs[name] = rows.reshape(len(rows), -1)
    return structs.view(np.uint8).reshape(len(structs), -1)


def assert_same_bits(found, expected):
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.view(f"i{found.itemsize}"), expected.view(f"i{found.itemsize}"))


def hard_inputs(encoding, count=6):
    """Floats for an input: the ties of its rounding, their neighbours, and values at and far beyond its range."""
    numbers = np.random.RandomState(0)
    by_channel = (-1, *[1] * (len(encoding.shape) - 1 - encoding.axis))
    scale = np.reshape(encoding.scale or 1, by_channel).astype(np.float32)
    origin = np.reshape(encoding.origin, by_channel).astype(np.float32)
    limits = np.iinfo(encoding.dtype)
    steps = numbers.randint(limits.min - 3, limits.max + 4, (count, *encoding.shape)) - encoding.zero_point
    x = ((steps + 0.5) * scale + origin).astype(np.float32)
    x[1::3] = np.nextafter(x[1::3], np.float32(np.inf))
    x[2::3] = np.nextafter(x[2::3], np.float32(-np.inf))
    extremes = np.float32([3e38, -3e38, 1e10, -1e10, 0.0, -0.0, 1e-44, 0.49999997 * scale.flat[0]])
    return np.concatenate([x, numbers.choice(extremes, (1, *encoding.shape))])
