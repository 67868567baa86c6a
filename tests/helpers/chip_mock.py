"""A mock of a MAX7800x's bus, on which both bittrue's C and the vendor's generated C can run."""

import ctypes
import re
import zlib

import numpy as np

from bittrue.graph import interpreter
from bittrue.targets.max7800x.firmware.answers import address

from helpers.c_programs import library, pointer

_FIRST_ADDRESS = 0x5000_0000
_WORDS = 0x0600_0000 // 4
_FAST_FIFO = 0x400C_0410

_HEADER = """
#include <stdint.h>
volatile uint32_t *mock_word(uint32_t address);
uint32_t mock_wait(void);
int mock_print(const char *format, ...);
#define NET_READ(address) (*mock_word(address))
#define NET_WRITE(address, word) (*mock_word(address) = (word))
#define NET_PRINTF mock_print
"""
_CNN_HEADER = """
#define CNN_OK 1
#define cnn_init() CNN_OK
#define cnn_load_weights() CNN_OK
#define cnn_load_bias() CNN_OK
#define cnn_configure() CNN_OK
#define cnn_time mock_wait()
int cnn_start(void);
"""
# The log has an address and a word for each access to a FIFO. A status register reads as full at random.
_SOURCE = f"""
#include <stdarg.h>
#include <stdio.h>
uint32_t memory[{_WORDS}], bus_log[1 << 22], logged, started, random_state, printed_size;
char printed[1 << 22];
void (*accelerator)(void);

volatile uint32_t *mock_word(uint32_t address) {{
    if (address >= 0x50000100u) return &memory[(address - {_FIRST_ADDRESS}u) / 4];
    random_state = random_state * 1664525u + 1013904223u;
    bus_log[logged++] = address;
    bus_log[logged] = random_state >> 28;
    return &bus_log[logged++];
}}
int cnn_start(void) {{ started = logged + 1; return 1; }}
uint32_t mock_wait(void) {{ accelerator(); return 1; }}
int mock_print(const char *format, ...) {{
    va_list arguments;
    va_start(arguments, format);
    printed_size += (uint32_t)vsprintf(printed + printed_size, format, arguments);
    va_end(arguments);
    return 0;
}}
"""


def _function(text, name):
    return re.search(rf"^\w+ {name}\(.*?^}}", text, re.DOTALL | re.MULTILINE)[0]


def vendor_source(firmware):
    """The generator's `load_input` and `cnn_unload` as they are, except that their addresses lead to the mock."""
    main = "".join(path.read_text() for path in firmware.glob("main*.c"))
    cnn = (firmware / "cnn.c").read_text()
    arrays = re.findall(r"^static const uint32_t input_\d+\[\] = .*$", main, re.MULTILINE)
    functions = [_function(cnn, "memcpy32"), _function(main, "load_input"), _function(cnn, "cnn_unload")]
    text = "\n".join([f'#include "{firmware / "sampledata.h"}"', "#define CNN_OK 1", *arrays, *functions])
    return re.sub(r"(\((?:volatile )?uint32_t \*\)) (0x\w{8})", r"\1 mock_word(\2)", text) + "\n"


class Board:
    """The C files of a folder, compiled with the mock."""

    def __init__(self, folder, sources=("net.c", "net_run.c"), options=()):
        for name, text in {"mock.h": _HEADER, "cnn.h": _CNN_HEADER, "mxc.h": "", "mock.c": _SOURCE}.items():
            (folder / name).write_text(text)
        self.c = library(folder, [*sources, "mock.c"], ["-include", folder / "mock.h", *options])
        self.memory = np.ctypeslib.as_array((ctypes.c_uint32 * _WORDS).in_dll(self.c, "memory"))

    def number(self, name):
        return ctypes.c_uint32.in_dll(self.c, name)

    def instances(self, network):
        """The words of data memory, as a view for each instance."""
        starts = (address(network.capacity.memory, np.arange(16), 0) - _FIRST_ADDRESS) // 4
        return [self.memory[start : start + network.capacity.tensor_words] for start in starts]

    def clear(self, network):
        for words in self.instances(network):
            words[:] = 0xA5A5_A5A5
        self.number("logged").value = self.number("random_state").value = 0

    def log(self):
        size = self.number("logged").value
        return np.array((ctypes.c_uint32 * size).in_dll(self.c, "bus_log"), np.uint32).reshape(-1, 2)

    def effect_of(self, network, function, *arrays):
        """A checksum of what a loading function leaves in data memory, and of all that it does with the FIFOs."""
        self.clear(network)
        function(*map(pointer, arrays))
        return zlib.crc32(np.concatenate([*self.instances(network), self.log().ravel()]).tobytes())

    def store(self, bytes_by_address):
        addresses = np.array(list(bytes_by_address), np.int64) - _FIRST_ADDRESS
        self.memory.view(np.uint8)[addresses] = list(bytes_by_address.values())

    def loaded_words(self, network):
        """The words that the first layer has been given, as a list for each instance or FIFO."""
        first = network.steps[0]
        log = self.log()
        if len(log):
            assert self.number("started").value == 1, "the accelerator must be started before a FIFO is written"
            fifos = sorted(set(log[:, 0].tolist()) - {_FIRST_ADDRESS + 4, _FAST_FIFO - 12})
            return [log[log[:, 0] == fifo, 1].tolist() for fifo in fifos]
        used = sorted({processor // 4 for processor in range(64) if first.input_mask >> processor & 1})
        return [self.instances(network)[index][first.in_offset // 4 : first.loaded_stop].tolist() for index in used]

    def on_start(self, function):
        self._callback = ctypes.CFUNCTYPE(None)(function)
        ctypes.c_void_p.in_dll(self.c, "accelerator").value = ctypes.cast(self._callback, ctypes.c_void_p).value

    def self_test(self):
        """Its status, and what it printed."""
        self.number("printed_size").value = 0
        status = self.c.net_selftest()
        return status, ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(self.c, "printed"))).decode()


def known_answer(network, sample):
    """The bytes that the chip leaves for an input, by their addresses, in the form of the generator's known answer."""
    tensors = interpreter.run(network.model.graph, (sample.reshape(1, *network.model.input_shapes[0]),))
    expected = {}
    for step in network.answered:
        instance, word, lane = step.output_layout.cells()
        first = (address(network.capacity.memory, instance, word) + lane).ravel()
        values = tensors[step.layer.label].ravel()
        for byte in range(4 if step.is_wide else 1):
            expected |= dict(zip((first + byte).tolist(), (values >> 8 * byte & 255).tolist()))
    return expected
