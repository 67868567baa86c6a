"""`net_selftest`: a golden set's vectors, from raw data through encoding, the network and decoding.

The outputs are compared value by value, and printed. What `net_encode` and `net_decode` give is compared by its CRC-32,
which saves the flash for a second copy of each input.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bittrue.exporter.firmware import decode, raw_inputs
from bittrue.exporter.firmware.c_text import c_type, constant_array, fill, indented, paragraphs
from bittrue.exporter.firmware.encode import Encoder, Entry
from bittrue.exporter.firmware.program import Program
from bittrue.exporter.firmware.selection import Selection
from bittrue.files.values import Array, Arrays, Batch

DECLARATION = """\
/* In $net_selftest.c. It calls $net_init, runs the golden vectors from their raw data, and prints a line for each that
 * bittrue golden check --outputs reads. It returns $NET_OK only if every value is right. */
int $net_selftest(void);"""

_FILE = """\
#include "$net.h"

#ifndef $NET_PRINTF
#include <stdio.h>
#define $NET_PRINTF printf
#endif

#define $NET_TEST_VECTORS ${count}

${definitions}

static uint32_t $net_crc32(const void *data, size_t size)
{
    const unsigned char *bytes = (const unsigned char *)data;
    uint32_t crc = 0xffffffffu;
    for (size_t index = 0; index < size; index++) {
        crc ^= bytes[index];
        for (int bit = 0; bit < 8; bit++)
            crc = crc & 1 ? (crc >> 1) ^ 0xedb88320u : crc >> 1;
    }
    return ~crc;
}

static int $net_complain(const char *place)
{
    $NET_PRINTF("Data mismatch in %s\\n", place);
    return 1;
}

/* Each of these three returns the number of its complaints. */
static int $net_test_encoding(int vector)
{
    int complaints = 0;
${encoding}
    return complaints;
}

static int $net_test_outputs(int vector)
{
    int differs = 0;
    $NET_PRINTF("vector %d:", vector);
${outputs}
    $NET_PRINTF("\\n");
    return differs ? $net_complain("$net_run") : 0;
}

static int $net_test_decoding(int vector)
{
    ${decode}(&$net_test_output, $net_test_work.y);
    int differs = $net_crc32($net_test_work.y, sizeof $net_test_work.y) != $net_test_decoded_crcs[vector];
    return differs ? $net_complain("${decode}") : 0;
}

int $net_selftest(void)
{
    int complaints = 0;
${model_check}    for (int vector = 0; vector < $NET_TEST_VECTORS; vector++) {
        if (${init_condition}$net_init() != $NET_OK) {
            $NET_PRINTF("$net_init failed\\n*** FAIL ***\\n");
            return $NET_FAILED;
        }
        complaints += $net_test_encoding(vector);
        if ($net_run(${inputs}, &$net_test_output) != $NET_OK) {
            $NET_PRINTF("$net_run failed\\n*** FAIL ***\\n");
            return $NET_FAILED;
        }
        int wrong_outputs = $net_test_outputs(vector);
        complaints += wrong_outputs ? wrong_outputs : $net_test_decoding(vector);
    }
    $NET_PRINTF("%s\\n", complaints ? "*** FAIL ***" : "*** PASS ***");
    return complaints ? $NET_FAILED : $NET_OK;
}
"""

_MODEL_CHECK = """\
/* A weight that is off by one step need not show in any output. */
if ($net_crc32($net_model, sizeof $net_model) != ${crc})
    complaints += $net_complain("$net_model");
"""

_ENCODING = """\
${entry}(${raw}, ${input});
if ($net_crc32(${input}, sizeof ${input}) != ${crc})
    complaints += $net_complain("${entry}");"""

_OUTPUT = """\
for (int index = 0; index < ${size}; index++) {
    $NET_PRINTF(" ${format}", (${printed_type})${values}[index]);
    differs |= ${values}[index] != ${expected}[vector][index];
}"""


@dataclass(frozen=True)
class Vectors:
    """What a golden set holds, as far as the self-test needs it. Every array has a row for each vector."""

    inputs: Batch
    outputs: Arrays  # as `golden check --outputs` expects them
    dequantized: Arrays  # what `decode` gives, ahead of the host's calls
    starts_afresh: bool  # whether the model has state, and each vector must find the initial one
    # Set if the set's outputs are not the model's: where each lies in the device's outputs.
    selections: Sequence[Selection] | None = None


@dataclass
class SelfTest:
    text: str = ""
    constant_bytes: int = 0  # that its vectors take in flash
    encoded_only: set[int] = field(default_factory=set)  # the vectors for which there is no raw data


def _flat(rows: Array) -> Array:
    return rows.reshape(len(rows), -1)


def _joined(batches: Arrays) -> Array:
    """For each vector, its arrays one after another."""
    return np.concatenate([_flat(rows) for rows in batches], axis=1)


def _crcs(rows: Array) -> Array:
    little_endian = rows.astype(rows.dtype.newbyteorder("<"))
    return np.array([zlib.crc32(row.tobytes()) for row in little_endian], np.uint32)


def _raw_data(encoder: Encoder, entry: Entry, encoded: Array) -> tuple[Array, Array]:
    """What the entry is given, and what it must make of that."""
    encoding = encoder.encoding
    if not entry.takes_readings:
        real = raw_inputs.real_inputs(encoding, encoded)
        is_index = encoding.scale is None and encoding.dtype != "float32"
        if is_index:  # the largest int32 rounds up as a float32, and would be refused
            real = np.clip(real, -(2**24), 2**24)
        return real, encoding(real)
    readings = raw_inputs.sensor_readings(encoding, encoded)
    expected = encoding(encoding.real(readings))
    return np.moveaxis(readings, 1, -1) if entry.is_interleaved else readings, expected


class _Writer:
    def __init__(self, program: Program, vectors: Vectors) -> None:
        self._program = program
        self._vectors = vectors
        self._definitions: list[str] = []
        self._result = SelfTest()

    def _constant(self, name: str, values: Array) -> str:
        self._definitions.append(constant_array(name, values))
        self._result.constant_bytes += values.nbytes
        return name

    def _stored_input(self, encoder: Encoder, encoded: Array, differs: Array) -> str:
        """The argument of `net_run` for an input of which some vectors have no raw data."""
        rows = np.where(differs, np.cumsum(differs) - 1, -1).astype(np.int16)
        self._definitions.append(
            "/* No raw data encodes to these vectors, so the network is given them as they are. */"
        )
        stored = self._constant(f"$net_test_stored{encoder.number}", _flat(encoded[differs]))
        row = self._constant(f"$net_test_stored_rows{encoder.number}", rows) + "[vector]"
        self._result.encoded_only.update(np.flatnonzero(differs).tolist())
        return f"{row} < 0 ? $net_test_input{encoder.number} : {stored}[{row}]"

    def _input(self, encoder: Encoder, encoded: Array) -> tuple[str, str]:
        """The statements that encode a vector, and the argument of `net_run`.

        One entry is given every vector, and feeds the network: the sensor's if it reaches every integer, as its data is
        the smallest. Any other is given only the first vector.
        """
        buffer = f"$net_test_input{encoder.number}"
        self._definitions.append(f"static {c_type(encoder.encoding.dtype)} {buffer}[$NET_INPUT{encoder.number}_SIZE];")
        keeps_readings = encoder.encoding.sensor_shift is not None and len(encoder.entries) > 1
        main_entry = encoder.entries[1 if keeps_readings else 0]

        statements = []
        for entry in encoder.entries:
            if entry is not main_entry:
                raw, expected = _raw_data(encoder, entry, encoded[:1])
                name = self._constant(f"{entry.name}_test_data", raw.ravel())
                check = fill(_ENCODING, entry=entry.name, raw=name, input=buffer, crc=f"{_crcs(expected)[0]:#x}u")
                statements.append(f"if (vector == 0) {{\n{indented(check)}\n}}")

        raw, expected = _raw_data(encoder, main_entry, encoded)
        name = self._constant(f"{main_entry.name}_test_data", _flat(raw))
        crcs = self._constant(f"{main_entry.name}_test_crcs", _crcs(expected))
        statements.append(
            fill(_ENCODING, entry=main_entry.name, raw=f"{name}[vector]", input=buffer, crc=f"{crcs}[vector]")
        )
        differs = (_flat(expected) != _flat(encoded)).any(axis=1)
        return "\n".join(statements), self._stored_input(encoder, encoded, differs) if differs.any() else buffer

    def _output_loop(self, values: str, name: str, expected: Array) -> str:
        is_float = expected.dtype.kind == "f"
        return fill(
            _OUTPUT,
            size=expected.shape[1],
            format="%.9g" if is_float else "%ld",
            printed_type="double" if is_float else "long",
            values=values,
            expected=self._constant(name, expected),
        )

    def _outputs_as_they_are(self) -> str:
        loops = []
        for index, rows in enumerate(self._vectors.outputs):
            member = self._program.member(index)
            loops.append(self._output_loop(f"$net_test_output.{member}", f"$net_test_expected_{member}", _flat(rows)))
        return "\n".join(loops)

    def _arranged_outputs(self) -> str:
        arrange = "$net_arrange"
        if self._vectors.selections is not None:
            arrange = "$net_test_arrange"
            signature = f"static void {arrange}(const void *output, int32_t *values)"
            self._definitions.append(decode.arranging_function(self._program, self._vectors.selections, signature))
        loop = self._output_loop("$net_test_work.values", "$net_test_expected", _joined(self._vectors.outputs))
        return f"{arrange}(&$net_test_output, $net_test_work.values);\n{loop}"

    def _work_area(self) -> str:
        """The integers and the floats are needed one after the other, so they share their memory."""
        members = [f"float y[{_joined(self._vectors.dequantized).shape[1]}];"]
        if self._program.has_own_order:
            members.append(f"int32_t values[{_joined(self._vectors.outputs).shape[1]}];")
        return f"static $net_output_t $net_test_output;\nstatic union {{ {' '.join(members)} }} $net_test_work;"

    def write(self, encoders: list[Encoder], model_file: bytes) -> SelfTest:
        vectors = self._vectors
        encodings, arguments = zip(*map(self._input, encoders, vectors.inputs))
        outputs = self._arranged_outputs() if self._program.has_own_order else self._outputs_as_they_are()
        decoded = _joined(vectors.dequantized).astype(np.float32)
        self._constant("$net_test_decoded_crcs", _crcs(decoded))
        self._result.text = fill(
            _FILE,
            count=len(decoded),
            definitions=paragraphs([*self._definitions, self._work_area()]),
            encoding=indented("\n".join(encodings)),
            outputs=indented(outputs),
            decode="$net_dequantize" if decode.has_host_calls(self._program) else "$net_decode",
            model_check=indented(fill(_MODEL_CHECK, crc=f"{zlib.crc32(model_file):#x}u")) if model_file else "",
            init_condition="" if vectors.starts_afresh else "vector == 0 && ",
            inputs=", ".join(arguments),
        )
        return self._result


def self_test(program: Program, encoders: list[Encoder], vectors: Vectors, model_file: bytes) -> SelfTest:
    """`model_file` is empty unless the program has the array `net_model`."""
    return _Writer(program, vectors).write(encoders, model_file)
