"""A TFLite model in the C source of a firmware project, as people and tools write it."""

import random

import numpy as np
import pytest

import bittrue
from bittrue.files import c_arrays

from helpers.common import DATA
from helpers.int8_files import small_network

CASE = DATA / "cases" / "c-array"
MODEL = small_network(1, "int8", ["CONV_2D", "LOGISTIC"])
OTHER = small_network(2, "int8", ["CONV_2D", "LOGISTIC"])


def listed(entries, separator=", "):
    entries = list(entries)
    return ",\n  ".join(separator.join(entries[start : start + 12]) for start in range(0, len(entries), 12))


def hexadecimal(content=MODEL):
    return listed(f"0x{byte:02x}" for byte in content)


def as_xxd(content=MODEL, name="model_tflite"):
    return f"unsigned char {name}[] = {{\n  {hexadecimal(content)}\n}};\nunsigned int {name}_len = {len(content)};\n"


def as_character(byte):
    text = chr(byte)
    return f"'{text}'" if text in 'TFL3{},;"/*' else f"'\\x{byte:x}'"


def as_words(size):
    return listed(f"0x{word:X}ULL" for word in np.frombuffer(MODEL + bytes(-len(MODEL) % size), f"<u{size}"))


def as_strings():
    lines = ("".join(f"\\{byte:03o}" for byte in MODEL[start : start + 20]) for start in range(0, len(MODEL), 20))
    return "\n".join(f'"{line}"' for line in lines)


SOURCES = {
    "xxd": as_xxd(),
    "attributes": '#include "model.h"\n#define ALIGN __attribute__((aligned(4)))\nextern "C" {\n'
    f'[[gnu::used]] alignas(16) const uint8_t model_tflite[{len(MODEL)}] ALIGN __attribute__((section(".a[1]"))) =\n'
    f"{{ {hexadecimal()}, }};\n}}",
    "decimal": f"const uint8_t model_tflite[] PROGMEM = {{{listed(map(str, MODEL), ',')}}};",
    "signed": f"const char model_tflite[] = {{{listed(f'(char){x}' for x in np.frombuffer(MODEL, np.int8))}}};",
    "octal": f"const char model_tflite[] = {{{listed(f'0{byte:o}' for byte in MODEL)}}};",
    "characters": f"const char model_tflite[] = {{{listed(map(as_character, MODEL))}}};",
    "comments": f"/* Größe {{ */\n// {as_xxd(OTHER).replace(chr(10), ' ')}\n"
    + as_xxd().replace(",\n", ", /* 1, */ // don't\n"),
    "other arrays": f'const char *labels[] = {{"{{no", "http://x"}};\nfloat mean[] = {{0.5f, 1}};\n'
    f"{as_xxd()}int f() {{ return 0; }}",
    "std::array": f"constexpr std::array<uint8_t, {len(MODEL)}> model_tflite = {{{{{hexadecimal()}}}}};",
    "macro": "#define model_tflite { \\\n" + hexadecimal().replace("\n", " \\\n") + " }\n",
    "32-bit words": f"const uint32_t model_tflite[] = {{{as_words(4)}}};",
    "64-bit words": f"const uint64_t model_tflite[] = {{{as_words(8)}}};",
    "string": f"const char model_tflite[] =\n{as_strings()};",
    "string in braces": f"const char model_tflite[] = {{{as_strings()}}};",
    "string in a namespace": f"namespace models {{\nconst char model_tflite[] = {as_strings()};\n}}",
    "the same twice": f"#ifdef A\n{as_xxd()}#else\n{as_xxd()}#endif\n",
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_way_of_writing_it(name, tmp_path):
    path = tmp_path / "model.cc"
    path.write_text(SOURCES[name], encoding="utf-8")
    for array_name in (None, "model_tflite"):
        assert c_arrays.read_model(path, array_name).rstrip(b"\0") == MODEL.rstrip(b"\0")


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")])
def test_each_way_of_saving_it(encoding, line_end, tmp_path):
    path = tmp_path / "model.h"
    path.write_bytes(SOURCES["comments"].replace("\n", line_end).encode(encoding))
    assert c_arrays.read_model(path) == MODEL


@pytest.mark.parametrize(("name", "text"), [("model.inc", hexadecimal()), ("sketch.ino", as_xxd())], ids=["inc", "ino"])
def test_the_entries_alone_and_a_sketch(name, text, cli, tmp_path):
    (tmp_path / name).write_text(f"// generated\n  {text}\n")
    assert c_arrays.read_model(tmp_path / name) == MODEL
    assert "0_conv_2d" in cli("inspect", tmp_path / name).out


REFUSED = {
    'INCBIN(model, "model.tflite");': "as with INCBIN, name that file",
    "extern const unsigned char model_tflite[];": "holds no TFLite model.*only declares",
    as_xxd()[:-400]: "model_tflite, in line 1: is cut short",
    as_xxd() + as_xxd(OTHER, "second"): "holds the models model_tflite, second. Choose one, as in .*:model_tflite",
    f"#if 0\n{as_xxd(OTHER)}#else\n{as_xxd()}#endif": "only the preprocessor can tell",
    as_xxd().replace("\n}", ",\n#ifdef PAD\n0,\n#endif\n}"): "has '#ifdef PAD 0'.*no integer",
    as_xxd().replace("\n}", ", 256}"): "has '256'.*no integer of 8 bits",
    as_xxd().replace("[]", "[100]"): "declares 100 entries",
}


@pytest.mark.parametrize(("text", "message"), REFUSED.items(), ids=REFUSED.values())
def test_what_is_unclear_is_refused(text, message, tmp_path):
    (tmp_path / "model.c").write_text(text)
    with pytest.raises(bittrue.BittrueError, match=message):
        bittrue.load(tmp_path / "model.c")


def test_the_case_gives_tflite_micros_answer(cli, tmp_path):
    cli("run", CASE / "net.cc", "--inputs", CASE / "x.npy", "-o", tmp_path / "y.npz")
    assert np.array_equal(np.load(tmp_path / "y.npz")["output0"], np.load(CASE / "expected.npy"))


def test_commands_take_one_of_several_models(cli, tmp_path):
    source = tmp_path / "models.cpp"
    source.write_text(as_xxd() + as_xxd(OTHER, "second"))
    (tmp_path / "second.tflite").write_bytes(OTHER)
    assert "Did you mean 'second'" in cli("inspect", f"{source}:secnod", status=2).err
    cli("export", tmp_path / "second.tflite", "-o", tmp_path / "second.onnx")
    cli("compare", f"{source}:second", "--against", tmp_path / "second.onnx")
    cli("golden", "record", f"{source}:second", "--vectors", 2, "-o", tmp_path / "set")
    cli("golden", "check", tmp_path / "set")
    cli("golden", "record", f"{source}:second", "-o", tmp_path / "other", "--c-header", source, "--force", status=2)
    source.write_text(as_xxd(name="second"))
    cli("golden", "check", tmp_path / "set", status=1)


def test_damaged_source_loads_or_gets_a_message(tmp_path):
    chance = random.Random(0)
    refused = 0
    for _ in range(100):
        text = list(SOURCES[chance.choice(list(SOURCES))])
        text[chance.randrange(len(text))] = chance.choice("{}\"'\\/*#,;x9 ")
        (tmp_path / "model.c").write_text("".join(text), encoding="utf-8")
        try:
            bittrue.load(tmp_path / "model.c")
        except bittrue.BittrueError:
            refused += 1
    assert 0 < refused < 100


def test_convert_says_that_an_int8_array_needs_no_converting(cli, tmp_path):
    printed = cli("convert", CASE / "net.cc", "--device", "tflite-micro", "-o", tmp_path / "out", status=2)
    assert "has quantized activations, and convert is for float models" in printed.err
