PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SOURCES := files graph targets precision layers importer exporter simulator conversion cli
NATIVE := simulator/engines/native
KERNELS := $(wildcard $(NATIVE)/kernels/*)
ARM_CC ?= aarch64-linux-gnu-gcc
STRICT = -Wall -Wextra -Werror -ffp-contract=off -I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
# A copy of the sources in the folder $(1), laid out as the installed package is.
laid_out = rm -rf $(1) && mkdir -p $(1) && cp -Rp api $(1)/bittrue && cp -Rp $(SOURCES) $(1)/bittrue

.PHONY: install demo test test-slow test-sanitized test-long test-oldest test-arm test-windows test-runtimes test-generator bench wheels lint types

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt $(KERNELS)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,tflite]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/bittrue demo

test: $(INSTALLED)
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto -m "not slow"

test-slow: $(INSTALLED)
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto -m slow

test-sanitized: $(INSTALLED)
	$(call laid_out,build/sanitized)
	gcc $(STRICT) -O1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -shared -fPIC \
		$(filter %.c,$(KERNELS)) -o build/sanitized/bittrue/$(NATIVE)/_kernels.abi3.so
	PYTHONPATH=build/sanitized ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --quiet --numprocesses auto --capture sys tests/simulator/engines/test_native.py tests/simulator/engines/test_native_integers.py

test-long: $(INSTALLED)
	$(BIN)/python tests/helpers/random_graphs.py 100000

# Every floor in pyproject.toml as a pin. That torch comes with CUDA: about 5 GB.
OLDEST ?= .venv-oldest
test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	grep -vE 'setuptools|win32' pyproject.toml | grep -oE '"[a-z-]+>=[0-9.]+' | sed 's/"//; s/>=/==/' > $(OLDEST)/floors.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/floors.txt --editable '.[dev,tflite]'
	OPENBLAS_NUM_THREADS=1 $(OLDEST)/bin/pytest --quiet --numprocesses auto

# The first run installs QEMU and an Arm64 Python under ~/.cache, with apt-get and pip. It needs Debian 12 on x86-64,
# with the packages gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
test-arm: $(INSTALLED)
	mkdir -p build/arm
	$(ARM_CC) $(STRICT) -O3 -shared -fPIC $(filter %.c,$(KERNELS)) -o build/arm/_kernels.abi3.so
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet tests/arm/check_arm.py

# --no-deps leaves out OpenVINO's telemetry package. Both need only NumPy.
test-runtimes: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps openvino==2026.5.1 opencv-python-headless==5.1.0.95
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet tests/exporter/onnx/check_runtimes.py

test-generator: $(INSTALLED)
	test -n "$$BITTRUE_GENERATOR" || { echo "Set BITTRUE_GENERATOR to the folder of ai8x-synthesis."; exit 2; }
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto tests/targets tests/exporter/description tests/exporter/firmware tests/conversion

bench: $(INSTALLED)
	$(BIN)/python benchmarks/simulation.py
	$(BIN)/python benchmarks/standard_int8.py
	$(BIN)/python benchmarks/int16.py
	$(BIN)/python benchmarks/sequences.py
	$(BIN)/python benchmarks/quantized_onnx.py
	$(BIN)/python benchmarks/quantized_exports.py
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/number_formats.py

# The first run installs Wine and a Python for Windows under ~/.cache, with apt-get, micromamba and pip.
WINDOWS_PYTHON_HOME ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/windows-python
export WINDOWS_PYTHON_HOME
WHEEL_PLATFORMS := manylinux2014_x86_64 manylinux2014_aarch64 win_amd64

wheels: $(addprefix wheel-,$(WHEEL_PLATFORMS))

# Each wheel is built from a fresh source distribution, so that it holds nothing of another's build.
wheel-%: $(INSTALLED)
	$(if $(filter win%,$*),tools/windows-python --version)
	rm -rf build/wheel-$* dist/bittrue-*-$*.whl
	BITTRUE_WHEEL_FOR=$* BITTRUE_WINDOWS_PYTHON=$(WINDOWS_PYTHON_HOME)/python $(BIN)/python -m build --outdir build/wheel-$*
	mkdir -p dist && mv build/wheel-$*/*.whl dist/

# The tests run against the unpacked wheel. tests/windows.txt lists them.
test-windows: wheel-win_amd64
	rm -rf build/windows
	$(BIN)/python -m zipfile --extract dist/bittrue-*-win_amd64.whl build/windows
	PYTHONPATH=$(CURDIR)/build/windows OMP_NUM_THREADS=1 tools/windows-python -m pytest --quiet -m "not slow" @tests/windows.txt

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) benchmarks/*.c
	$(CC) $(STRICT) -fsyntax-only $(filter %.c,$(KERNELS))

# mypy does not follow package-dir.
types: $(INSTALLED)
	$(call laid_out,build/types)
	cd build/types && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache bittrue
