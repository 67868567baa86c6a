PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SOURCES := files graph targets precision layers importer exporter simulator cli

.PHONY: install demo test test-oldest test-arm test-runtimes test-generator bench lint types

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,tflite]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/bittrue demo

test: $(INSTALLED)
	$(BIN)/pytest --quiet --numprocesses auto

# Every floor in pyproject.toml as a pin. That torch comes with CUDA: about 5 GB.
OLDEST ?= .venv-oldest
test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	grep -oE '"[a-z-]+>=[0-9.]+' pyproject.toml | grep -v setuptools | sed 's/"//; s/>=/==/' > $(OLDEST)/floors.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/floors.txt --editable '.[dev,tflite]'
	$(OLDEST)/bin/pytest --quiet --numprocesses auto

# The first run installs QEMU and an Arm64 Python under ~/.cache, with apt-get and pip. It needs Debian 12 on x86-64.
test-arm: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet tests/arm/check_arm.py

# --no-deps leaves out OpenVINO's telemetry package. Both need only NumPy.
test-runtimes: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps openvino==2026.5.1 opencv-python-headless==5.1.0.95
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet tests/exporter/onnx/check_runtimes.py

test-generator: $(INSTALLED)
	test -n "$$BITTRUE_GENERATOR" || { echo "Set BITTRUE_GENERATOR to the folder of ai8x-synthesis."; exit 2; }
	$(BIN)/pytest --quiet --numprocesses auto tests/targets tests/exporter/description

bench: $(INSTALLED)
	$(BIN)/python benchmarks/simulation.py
	$(BIN)/python benchmarks/standard_int8.py
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/number_formats.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow package-dir, so it gets a copy that is laid out as the installed package is.
types: $(INSTALLED)
	rm -rf build/types && mkdir -p build/types
	cp -Rp api build/types/bittrue && cp -Rp $(SOURCES) build/types/bittrue
	cd build/types && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache bittrue
