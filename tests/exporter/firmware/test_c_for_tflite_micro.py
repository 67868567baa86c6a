"""The code for a TFLite file, and the command's rules on names, sets and folders."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import bittrue
from bittrue.exporter.firmware.tflite_micro import resolver_method
from bittrue.files.tflite.reader import read_network
from bittrue.importer.tflite import variables
from bittrue.importer.tflite.operators import READERS
from bittrue.simulator.loading.integer_files import standard_model
from bittrue.targets.tflite_micro.arena.allowance import allowance_bytes

from helpers import c_programs as c
from helpers import int8_files, int16_files, more_operators, stateful_files
from helpers.common import DATA
from helpers.micro_mock import RESOLVER_METHODS, Program

pytestmark = [c.needs_compiler, pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")]

KINDS = ["CONV_2D", "MAX_POOL_2D"]
FILES = {
    "float ports": lambda: int8_files.small_network(1, "float32", KINDS),
    "uint8 ports": lambda: int8_files.small_network(2, "uint8", KINDS),
    "int16": lambda: int16_files.single_operator("CONV_2D", 0),
    "two inputs": lambda: int8_files.single_operator("ADD", 100),
    "truth values": lambda: more_operators.seeded_file("GREATER", "int8", 0),
    "indices": lambda: more_operators.seeded_file("ARG_MAX", "int8", 0),
    "variables": lambda: stateful_files.streaming(1),
}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.tflite").write_bytes(int8_files.small_network(3, "int8", KINDS))
    return tmp_path


def self_test(program, file, name="net"):
    """The board computes the file that is in the program's array."""

    def start(content):
        return bittrue.Simulator(standard_model(content, file).with_sequence(True), engine="numpy").run

    model = bittrue.load(file)
    inputs = [np.zeros((1, *shape), dtype) for shape, dtype in zip(model.input_shapes, model.input_types)]
    return program.self_test(start, Path(file).stat().st_size, inputs, name)


@pytest.mark.parametrize(("name", "state"), [*((name, "--reset") for name in FILES), ("variables", "--sequence")])
def test_the_self_test_passes_and_prints_what_golden_check_reads(name, state, here, cli):
    Path("net.tflite").write_bytes(FILES[name]())
    cli("golden", "record", "net.tflite", "--vectors", 3, state, "-o", "set")
    cli("firmware", "net.tflite", "--golden", "set", "-o", "c")
    program = Program(here / "c")
    assert self_test(program, "net.tflite") == 0, Path("c/log.txt").read_text()
    assert (program.variables > 0) == (name == "variables")
    cli("golden", "check", "set", "--outputs", "c/log.txt")


def test_what_an_application_prints_after_the_self_test_is_no_result(here, cli):
    cli("golden", "record", "net.tflite", "--vectors", 2, "-o", "set")
    cli("firmware", "net.tflite", "--golden", "set", "-o", "c")
    assert self_test(Program(here / "c"), "net.tflite") == 0
    log = Path("c/log.txt").read_text()
    zeros = " 0" * len(log.splitlines()[0].split()[2:])
    for text, status in {
        f"{log}histogram:{zeros}\n": 0,
        f"{log}vector 1:{zeros}\n": 1,
        f"{log}output:{zeros}\n": 2,
        log.replace("*** PASS", f"got:{zeros}\n*** PASS"): 2,
    }.items():
        Path("log.txt").write_text(text)
        cli("golden", "check", "set", "--outputs", "log.txt", status=status)


def edit(path, old, new):
    text = Path(path).read_text()
    assert re.search(old, text)
    Path(path).write_text(re.sub(old, new, text, count=1))


def change_a_weight():
    content = Path("net.tflite").read_bytes()
    position = content.index(read_network(content).operators[0].inputs[1].data.tobytes())
    text = Path("c/net_model.c").read_text()
    start, end = list(re.finditer("0x..", text))[position].span()
    Path("c/net_model.c").write_text(f"{text[:start]}{content[position] ^ 1}{text[end:]}")


FAULTS = {
    "net_model": change_a_weight,
    "net_encode": lambda: edit("c/net.c", r"rest >= 0.5f", "rest >= 0.3f"),
    "net_decode": lambda: edit("c/net.c", r"return steps \* ", "return 1.000001f * steps * "),
    "net_run": lambda: edit("c/net_run.cpp", r"sizeof output->output1\)", "1)"),
}


@pytest.mark.parametrize("place", FAULTS)
def test_the_self_test_fails_on_a_fault_in_any_part(place, here, cli):
    cli("golden", "record", "net.tflite", "--vectors", 2, "-o", "set")
    cli("firmware", "net.tflite", "--golden", "set", "-o", "c")
    FAULTS[place]()
    assert self_test(Program(here / "c"), "net.tflite") == 1
    assert f"Data mismatch in {place}\n" in Path("c/log.txt").read_text()
    cli("golden", "check", "set", "--outputs", "c/log.txt", status=1)


@pytest.mark.slow
def test_two_models_share_a_folder_and_a_program(here, cli):
    Path("other.tflite").write_bytes(FILES["int16"]())
    files = {"wake": "net.tflite", "Scene_2": "other.tflite"}
    for name, file in files.items():
        cli("golden", "record", file, "--vectors", 2, "-o", name, "--c-header", f"{name}/vectors.h", "--name", name)
        cli("firmware", file, "--golden", name, "--name", name, "-o", "c")
    program = Program(here / "c", files)
    for name, file in files.items():
        assert self_test(program, file, name) == 0
        for source in (f"{name}.c", f"{name}_model.c", f"{name}_selftest.c"):
            assert all(symbol.lstrip("_").startswith(name) for symbol in program.symbols(source))
        for path in (*Path("c").glob(f"{name}*.[ch]"), Path(name, "vectors.h")):
            assert all(x.startswith(f"{name.upper()}_") for x in re.findall(r"#define (\w+)", path.read_text()))

    cli("golden", "update", "wake")  # which keeps the name
    includes = [f'#include "{header}"\n' for name in files for header in (f"c/{name}.h", f"{name}/vectors.h")]
    uses = " + ".join(f"{name}_golden_{port}0[0][0]" for name in files for port in ("input", "output"))
    Path("both.c").write_text(f"{''.join(includes)}int first(void) {{ return {uses} + WAKE_GOLDEN_VECTORS; }}\n")
    c.run_compiler(*c.STRICT, "-fsyntax-only", "both.c")
    edit("wake/vectors.h", r"\{-?\d+,", "{77, 77,")
    assert "is stale" in cli("golden", "check", "wake", status=1).out


def test_every_operator_has_its_method_of_the_resolver():
    kinds = {*READERS, *variables.WITHOUT_A_LAYER, "SHAPE", "EXP", "LOG", "NEG", "SQRT", "SQUARE"}
    assert sorted(resolver_method(kind).removeprefix("Add") for kind in kinds) == sorted(RESOLVER_METHODS.split())


def test_the_allowance_for_the_arena_suffices_for_every_operator():
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    for stem in ("int8", "int16", "stateful", "more"):
        stored = np.load(DATA / f"{stem}-operators.npz")
        for content in (stored[key].tobytes() for key in stored if key.endswith("/model")):
            runtime.Interpreter.from_bytes(content, arena_size=allowance_bytes(read_network(content)))
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_bytes(int8_files.small_network(3, "int8", KINDS), arena_size=1200)


def test_the_array_is_a_model_again_and_gives_the_same_code(here, cli):
    cli("firmware", "net.tflite", "-o", "c")
    cli("firmware", "c/net_model.c", "-o", "again")
    for path in Path("c").glob("net*"):
        assert path.read_text().splitlines()[1:] == Path("again", path.name).read_text().splitlines()[1:]
    assert "named twice" in cli("firmware", "c/net_model.c", "-o", "c", "--force", status=2).err


@pytest.mark.parametrize("name", ["", "2nd", "a-b", "_net", "a__b", "a_", "é", "a\n", "../x", "x" * 41, "math", "CNN"])
def test_bad_names_are_refused(name, here, cli):
    assert "--name" in cli("firmware", "net.tflite", "-o", "c", "--name", name, status=2).err
    cli("golden", "record", "net.tflite", "-o", "set", "--c-header", "v.h", "--name", name, status=2)
    assert [path.name for path in here.iterdir()] == ["net.tflite"]


def test_a_name_without_a_header_is_refused(here, cli):
    assert "--c-header" in cli("golden", "record", "net.tflite", "-o", "set", "--name", "a", status=2).err


def test_a_users_text_stays_in_its_comment(here):
    model = int8_files.unpacked(Path("net.tflite").read_bytes())
    graph = model.subgraphs[0]
    graph.tensors[graph.outputs[0]].name = "y */\n#error /* ??/\n$net ${size} é\\"
    Path("$NET é.tflite").write_bytes(int8_files.packed(model))
    bittrue.firmware("$NET é.tflite", "c")
    c.library(here / "c", ["net.c", "net_model.c"])
    assert "tensor y _/_#error /_ __/__net __size_ __" in Path("c/net.h").read_text(encoding="ascii")


def test_a_set_of_another_model_is_refused(here, cli):
    cli("golden", "record", "net.tflite", "--vectors", 2, "-o", "set")
    content = bytearray(Path("net.tflite").read_bytes())
    content[content.index(read_network(bytes(content)).operators[0].inputs[1].data.tobytes())] ^= 1
    Path("retrained.tflite").write_bytes(content)
    Path("other.tflite").write_bytes(FILES["int16"]())
    for arguments in (["retrained.tflite"], ["other.tflite"], ["net.tflite", "--device", "tflite-micro-2026-10"]):
        assert "is not a set of this model" in cli("firmware", *arguments, "--golden", "set", "-o", "c", status=2).err
    assert "is no golden set" in cli("firmware", "net.tflite", "--golden", "net.tflite", "-o", "c", status=2).err
    assert not Path("c").exists()


def test_the_remedy_for_a_set_of_another_build_works(here, cli):
    stored = DATA / "release-d5b9320" / "converted"
    command = ["firmware", stored / "tflite-micro", "--golden", stored / "tflite-micro-set", "-o", "c"]
    assert "add --device tflite-micro-2026-10" in cli(*command, status=2).err
    cli(*command, "--device", "tflite-micro-2026-10")


def test_a_report_never_replaces_a_file_of_the_set(here, cli):
    cli("golden", "record", "net.tflite", "--vectors", 1, "-o", "set")
    command = ["firmware", "net.tflite", "--golden", "set", "-o", "c", "--force"]
    assert "is a file of the golden set" in cli(*command, "--json", "set/golden.json", status=2).err
    cli(*command, "--json", "set/report.json")


def test_the_resolver_suits_the_older_copies(here, cli):
    for device in ("arduino", "edge-impulse"):
        Path("net.tflite").write_bytes(more_operators.seeded_file("REVERSE_V2", "int8", 0))
        refusal = cli("firmware", "net.tflite", "--device", device, "-o", "c", status=2).err
        assert f"needs REVERSE_V2, which the device {device} lacks" in refusal
    assert not Path("c").exists()

    Path("net.tflite").write_bytes(np.load(DATA / "stateful-operators.npz")["lstm-int8-9/model"].tobytes())
    for device, ending in {"arduino": "LSTM", "edge-impulse": "Lstm"}.items():
        cli("firmware", "net.tflite", "--device", device, "-o", "c")
        assert f"AddUnidirectionalSequence{ending}()" in Path("c/net_run.cpp").read_text()


def test_only_unchanged_files_are_replaced(here, cli):
    cli("golden", "record", "net.tflite", "--vectors", 2, "-o", "set")
    cli("firmware", "net.tflite", "--golden", "set", "-o", "c", "--json", "report.json")
    Path("c/main.c").write_text("mine")
    assert "Removed net_selftest.c" in cli("firmware", "net.tflite", "-o", "c", "--json", "report.json").out
    assert sorted(path.name for path in Path("c").glob("[!.]*")) == [
        *("main.c", "net.c", "net.h", "net_model.c", "net_run.cpp")
    ]
    edit("c/net.c", "Written", "Edited")
    assert "net.c (changed" in cli("firmware", "net.tflite", "-o", "c", status=2).err
    assert "net_model.c (not known" in cli("firmware", "net.tflite", "-o", "c", "--name", "net_model", status=2).err
    assert "Edited" in Path("c/net.c").read_text()
    cli("firmware", "net.tflite", "-o", "c", "--force")
    assert "Edited" not in Path("c/net.c").read_text() and Path("c/main.c").read_text() == "mine"


def test_what_no_board_here_runs_is_refused(here, cli):
    shutil.copy(DATA / "onnx-quantized" / "resnet.qdq_s8s8.onnx", "quantized.onnx")
    assert "convert --device tflite-micro" in cli("firmware", "quantized.onnx", "-o", "c", status=2).err
    cli("export", "net.tflite", "-o", "export.onnx")
    assert "--mode tflite" in cli("firmware", "export.onnx", "-o", "c", status=2).err
    assert "MAX7800x" in cli("firmware", "net.tflite", "--description", "x.yaml", "-o", "c", status=2).err
    assert not Path("c").exists()
