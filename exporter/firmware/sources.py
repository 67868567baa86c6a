"""Puts the parts of a program together as files."""

from dataclasses import dataclass

from bittrue.exporter.firmware import decode, encode, selftest
from bittrue.exporter.firmware.c_text import comment, fill, paragraphs, with_name
from bittrue.exporter.firmware.program import Program, Runtime
from bittrue.files import listing

# Every file that can be written, after the program's name
FILE_ENDINGS = (".h", ".c", "_model.c", "_run.c", "_run.cpp", "_selftest.c")

_HEADER = """\
#ifndef $NET_FIRMWARE_H
#define $NET_FIRMWARE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What a function that can fail returns. */
#define $NET_OK 0
#define $NET_FAILED 1

${declarations}

#ifdef __cplusplus
}
#endif

#endif"""


@dataclass(frozen=True)
class Sources:
    files: dict[str, str]  # by their names
    caveats: list[str]  # where the code is not exact, or stops early
    notes: list[str]


def _notes_on(test: selftest.SelfTest, count: int) -> list[str]:
    notes = [f"The self-test's {count} vector(s) take {test.constant_bytes:,} bytes of flash."]
    if test.encoded_only:
        notes.append(
            f"No raw data encodes to vector {listing(sorted(test.encoded_only))}, which is normal where the encoding "
            "pads or repeats values. For those, the self-test checks the encoding on the nearest raw data, and runs "
            "the network on the vector as it is stored."
        )
    return notes


def write(program: Program, runtime: Runtime, vectors: selftest.Vectors | None, name: str) -> Sources:
    encoders = encode.encoders_of(program.encoding.inputs)
    encoding = encode.encoding_part(encoders)
    decoding = decode.decoding_part(program, runtime.output_origin)
    declarations = [encoding.declarations, decoding.declarations, runtime.declarations]
    libraries = "#include <math.h>\n#include <string.h>" if decode.has_host_calls(program) else "#include <string.h>"
    definitions = ['#include "$net.h"', libraries, encoding.definitions, decoding.definitions, runtime.definitions]
    further_files = dict(runtime.files)
    notes = [*runtime.notes, *(note for encoder in encoders for note in encoder.notes())]
    if vectors is not None:
        test = selftest.self_test(program, encoders, vectors, runtime.model_file)
        declarations.append(selftest.DECLARATION)
        further_files["$net_selftest.c"] = test.text
        notes += _notes_on(test, len(vectors.inputs[0]))

    texts = {
        "$net.h": fill(_HEADER, declarations=paragraphs(declarations)),
        "$net.c": paragraphs(definitions),
        **further_files,
    }
    opening = comment(f"Written by bittrue firmware for {program.subject}.")
    return Sources(
        files={
            with_name(file, name): with_name(paragraphs([opening, text]), name) + "\n" for file, text in texts.items()
        },
        caveats=[with_name(caveat, name) for caveat in decode.caveats(program)],
        notes=[with_name(note, name) for note in notes],
    )
