import random

import pytest
import yaml

from bittrue.files import muted
from bittrue.files.errors import BittrueError, InputError, UnsupportedError
from bittrue.files.yaml_file import read_yaml
from bittrue.targets.max7800x.description_file import read_description

from helpers.common import SHARED, needs_shared
from helpers.descriptions import DEMO_DESCRIPTION


@pytest.fixture
def read(tmp_path):
    def read_text(content):
        path = tmp_path / "net.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_description(path)

    return read_text


@needs_shared
def test_the_published_descriptions_parse():
    paths = sorted((SHARED / "descriptions").glob("*.yaml"))
    for path in paths:
        plain = yaml.safe_load(path.read_text())
        assert read_yaml(path, "description") == plain
        with muted():
            layers = read_description(path).layers
        indices = {entry["name"]: index for index, entry in enumerate(plain["layers"]) if "name" in entry}
        indices |= {buffer["name"]: -2 for buffer in plain.get("data_buffer", ())}
        for index, (layer, entry) in enumerate(zip(layers, plain["layers"], strict=True)):
            written = entry.get("in_sequences", index - 1)
            wanted = [indices.get(x, x) for x in (written if isinstance(written, list) else [written])]
            assert list(layer.in_sequences) == wanted
            assert all(-2 <= source < index for source in layer.in_sequences)
    assert len(paths) == 49


@pytest.mark.parametrize(
    "variant",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "  # réglé: [\n").encode(),
        lambda text: (
            text.upper()
            .replace("NAME: FIRST", "Name: first")
            .replace("NAME: SECOND", "name: second")
            .replace("THIRD", "third")
        ),
        lambda text: text.replace("true", "tRUE").replace("op:", "convolution:").replace("activate", "activation"),
    ],
)
def test_spelling_and_encoding_do_not_matter(read, variant):
    assert read(variant(DEMO_DESCRIPTION)).layers == read(DEMO_DESCRIPTION).layers


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("max_pool", "max_pol", 13, "unknown key 'max_pol'. Did you mean 'max_pool'?"),
        ("dataset", "datset", 2, "Did you mean 'dataset'?"),
        ("op: mlp", "op: mpl", 19, "Did you mean 'mlp'?"),
        ("pool_first: false", "max_pool: 3", 13, "duplicate key 'max_pool', which line 12"),
        ("flatten: true", "Operation: fc", 20, "duplicate key 'Operation': line 19"),
        ("first, second", "first, secnd", 10, "no layer 'secnd'. Did you mean 'second'?"),
        ("first, second", "0, 9", 10, "no layer '9'. Indices run from 0 to 4"),
        ("first, second", "0, -2", 10, "no layer '-2'"),
        ("first, second", "0, third", 10, "has not run before"),
        ("name: second", "name: FIRST", 7, "is called 'first' already"),
        ("name: second", "name: 4", 7, "is called '4' already"),
        ("name: second", "name: Input", 7, "reserved"),
        ("name: second", "name: first/pool", 7, "reserved"),
        ("pool_first: false", "avg_pool: 2", 13, "both max_pool and avg_pool"),
        ("pool_first: false", "pool_first: maybe", 12, "true or false"),
        ("pool_first: false", "operands: 17", 12, "from 2 to 16"),
        ("pool_first: false", "pad: -1", 12, "pad: is -1"),
        ("pool_first: false", "pad: 1.5", 12, "whole number"),
        ("pool_first: false", "in_crop: 1", 12, "[first, last]"),
        ("pool_first: false", "quantization: 3", 12, "quantization: unknown value '3'"),
        ("pool_first: false", "sequence: 0", 12, "as is that of the layer on line 4"),
        ("pool_first: false", "weight_source: third", 12, "no weights of its own"),
        ("pool_first: false", "weight_source: input", 12, "the input has no weights"),
        ("pool_first: false", "op: sub", 11, "contradicts"),
        ("0x0000.0000.0000.0001", "0x00g1", 6, "a mask"),
        ("    flatten", "\tflatten", 20, "not valid YAML"),
        ("true", "!!python/object/apply:print []", 20, "not plain data"),
        ("  - op: mlp", "  - 7\n  - op: mlp", 3, "each must have keys"),
    ],
)
def test_an_error_has_the_file_the_line_and_the_remedy(read, old, new, line, words):
    with pytest.raises(InputError) as error:
        read(DEMO_DESCRIPTION.replace(old, new))
    assert f"net.yaml:{line}: " in str(error.value)
    assert words in str(error.value)


@pytest.mark.parametrize(
    "key",
    [
        "next_sequence",
        "bypass",
        "in_channel_skip",
        "simulated_sequence",
        "snoop_sequence",
    ],
)
def test_layer_keys_that_are_refused_by_name(read, key):
    with pytest.raises(UnsupportedError, match=f"net.yaml:3: '{key}' is for"):
        read(f"layers:\n  - pad: 1\n    {key}: 1\n")


@pytest.mark.parametrize("key", ["snoop", "bias", "weights"])
def test_top_keys_that_are_refused_by_name(read, key):
    with pytest.raises(UnsupportedError, match=f"net.yaml:1: '{key}' is for"):
        read(f"{key}: x\nlayers:\n  - pad: 1\n")


def test_every_placement_key_is_accepted(read):
    text = (
        "output_map: 0xf\nunload: [{processors: 1}]\nlayers:\n- {processors: 0xff00.0000, output_processors: 3, "
        "in_offset: 0, out_offset: 0x4000, write_gap: 1, read_gap: 1, data_format: chw, streaming: true, "
        "bias_group: [0, 1], calcx4: true, readahead: true, tcalc: false}\n- {in_skip: 1, bias_quadrant: 2}"
    )
    first, _ = read(text).layers
    assert (first.processors, first.data_format, first.streaming) == (0xFF000000, "CHW", True)


def test_sequence_sorts_and_indices_follow_it(read):
    text = "layers: [{name: c, sequence: 7}, {name: d, in_sequences: 0}, {name: a, sequence: 2}, {name: b}]"
    found = [(x.name, x.in_sequences, x.output) for x in read(text).layers]
    assert found == [("a", (-1,), False), ("b", (0,), False), ("c", (1,), False), ("d", (0,), True)]


def test_aliases_and_merges_work(read):
    first, second = read("layers:\n- &usual {pad: 2, activate: abs}\n- <<: *usual\n  pad: 0\n").layers
    assert (first.pad, second.pad, second.activate) == ((2,), (0,), "Abs")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(25)), "expanded"),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i},' * 9}]}}\n" for i in range(12)),
            "expanded",
        ),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "nested"),
        ("layers: &all [*all]", "alias"),
        ("layers: " + "[" * 100_000, "nest"),
        ("#" * 9 * 2**20, "past the limit"),
        ("# nothing\n", "no network description"),
        ("layers: []", "at least one layer"),
        ("layers: [{}]\n---\nlayers: [{}]", "second document"),
    ],
    ids=range(9),
)
def test_files_without_bound_or_content_are_refused(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def test_nothing_but_bittrue_errors_escapes_from_damaged_files(read):
    rng, outcomes = random.Random(0), set()
    junk = [*"[]{}:,-&*!|>'\"#?%@\n\t\0 ", "<<: ", "~", ".nan", "-1", "9" * 5000, "0x", "&a ", "*a", "[[]]", "{a: b}"]
    junk += ["!!int ", "!!float ", "!!bool ", "é", "²", "1e999", "2001-02-30", "---\n", "0:0", "=", "\x85"]
    names = ["in_sequences", "weight_source", "name", "sequence", "kernel_size", "processors", "op", "in_crop", "<<"]
    for _ in range(1500):
        text = DEMO_DESCRIPTION
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = rng.choice(
                [
                    text[:at] + rng.choice(junk) + text[at + rng.randint(0, 6) :],
                    f"{text}    {rng.choice(names)}: {rng.choice(junk)}{rng.choice(['', *junk])}\n",
                ]
            )
        try:
            outcomes.add(bool(read(text).layers))
        except BittrueError as error:
            assert "net.yaml" in str(error)
            outcomes.add(False)
    assert outcomes == {True, False}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be"])
def test_another_encoding_is_named_as_the_cause(encoding, tmp_path):
    (tmp_path / "net.yaml").write_bytes(f"# réglé\n{DEMO_DESCRIPTION}".encode(encoding))
    with pytest.raises(InputError, match=r"byte \d+ of the description is no text in UTF-8.*Save it as UTF-8"):
        read_description(tmp_path / "net.yaml")
