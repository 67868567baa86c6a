"""The native engine's kernels. Where they do not compile, the install goes on without them."""

from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("simulator/engines/native/kernels")

setup(
    ext_modules=[
        Extension(
            "bittrue.simulator.engines.native._kernels",
            sources=sorted(path.as_posix() for path in KERNELS.glob("*.c")),
            depends=sorted(path.as_posix() for path in KERNELS.glob("*.h")),
            # These come after a user's CFLAGS, and so overrule any that would change a result.
            extra_compile_args=[
                "-O3",
                "-g0",
                "-fno-fast-math",
                "-ffp-contract=off",
                "-fno-trapping-math",
                "-fvisibility=hidden",
            ],
            libraries=["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
