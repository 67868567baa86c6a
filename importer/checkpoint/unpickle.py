"""torch's two file formats, read without importing or calling anything that a file names.

`torch.load(weights_only=True)` refuses nearly every real checkpoint, over an optimizer class or a NumPy scalar. Here
tensors and plain containers are rebuilt, and everything else becomes an inert record that can be written back.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, ClassVar

import torch
from torch import Tensor

from bittrue.files import MAX_FILE_BYTES, InputError, warn
from bittrue.files.values import MAX_TENSOR_VALUES

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8},
    **{"Byte": torch.uint8, "Bool": torch.bool, "ComplexFloat": torch.complex64, "Untyped": torch.uint8},
    **{"QInt8": torch.int8, "QUInt8": torch.uint8, "QInt32": torch.int32},  # their tensors stay records
}
# Calls of these only make data, so they are safe to write back for the next reader to run.
_PLAIN_DATA = {
    *("dtype", "scalar", "_reconstruct", "_frombuffer", "encode", "bytes", "set", "frozenset", "complex", "slice"),
    *("range", "xrange", "device", "Size", "Counter", "defaultdict", "deque", "date", "datetime", "timedelta"),
    *("timezone", "Path", "PosixPath", "PurePosixPath", "WindowsPath", "PureWindowsPath", "TorchVersion"),
}
_PLAIN_MODULES = ("numpy", "_codecs", "__builtin__", "builtins", "torch", "collections", "datetime", "pathlib")


@dataclass(frozen=True)
class Name:
    """A class or function that the file names."""

    module: str
    name: str

    def __call__(self, *args: Any) -> Any:
        build = _BUILDERS.get((self.module, self.name))
        return build(*args) if build else Record(self, args, called=True)

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False)
class Record:
    """An object that was not built."""

    maker: Name
    args: tuple[Any, ...] = field(repr=False)
    called: bool  # rather than allocated without running its constructor
    state: Any = field(default=None, repr=False)
    elements: list[Any] = field(default_factory=list, repr=False)
    entries: list[tuple[Any, Any]] = field(default_factory=list, repr=False)

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))


def tensor_in(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Tensor:
    if not all(type(n) is int for n in size) or math.prod(size) > MAX_TENSOR_VALUES:
        raise InputError(f"a tensor of shape {size} is past the limit of {MAX_TENSOR_VALUES} values.")
    return Tensor.as_strided(storage, size, stride, offset)


_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): lambda pairs=(): OrderedDict(list.copy(pairs) if pairs else ()),
    ("torch._utils", "_rebuild_tensor"): tensor_in,
    ("torch._utils", "_rebuild_tensor_v2"): tensor_in,
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
    # Tensors on devices that have no storage class, such as old versions of mps, are saved by way of the CPU.
    ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"): lambda data, *_: data,
    ("torch.tensor_in", "_rebuild_from_type_v2"): lambda rebuild, _type, args, _state: Name.__call__(rebuild, *args),
}


class _Reader(pickle._Unpickler):
    """The pure Python unpickler, since the opcodes that build objects can be replaced in it."""

    stack: list[Any]
    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)

    def __init__(self, stream: BinaryIO, fetch: Callable[[str, int], bytearray]) -> None:
        super().__init__(stream, encoding="latin1")
        self._fetch = fetch
        self.buffers: dict[str, tuple[bytearray, torch.dtype]] = {}

    def find_class(self, module: str, name: str) -> Name:
        return Name(module, name)

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # the old format's note of a pickled module's source
            return pid[1]
        _, kind, key, _device, count, *_ = pid
        dtype = _STORAGES[kind.name.removesuffix("Storage")]
        if key not in self.buffers:
            self.buffers[key] = self._fetch(key, int(count) * dtype.itemsize), dtype
        buffer = self.buffers[key][0]
        return torch.frombuffer(buffer, dtype=dtype) if buffer else torch.empty(0, dtype=dtype)

    def _allocate(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = Record(self.stack[-1], args, called=False)

    def _allocate_with_keywords(self) -> None:
        self.stack.pop()
        self._allocate()

    def _set_state(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        if isinstance(target, Record):
            target.state = state
        elif isinstance(target, OrderedDict) and isinstance(state, dict) and "_metadata" in state:
            vars(target)["_metadata"] = state["_metadata"]

    dispatch[pickle.NEWOBJ[0]] = _allocate
    dispatch[pickle.NEWOBJ_EX[0]] = _allocate_with_keywords
    dispatch[pickle.BUILD[0]] = _set_state
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]  # which does not allocate ahead of reading


def _read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(f"it unpacks to more than the limit of {MAX_FILE_BYTES // 2**20} MiB.")
        main = next((name for name in archive.namelist() if name.rpartition("/")[2] == "data.pkl"), None)
        if main is None:
            raise ValueError("a zip archive that torch did not write")
        root = main.removesuffix("data.pkl")
        if root + "byteorder" in archive.namelist() and archive.read(root + "byteorder") != b"little":
            raise ValueError("written on a big-endian machine")
        return _Reader(
            io.BytesIO(archive.read(main)), lambda key, _: bytearray(archive.read(f"{root}data/{key}"))
        ).load()


def _read_legacy(content: bytes) -> Any:
    """Five pickles (magic, version, platform, the object, the storages' keys), then each storage's size and bytes."""
    stream = io.BytesIO(content)
    room = len(content)

    def reserve(_: str, size: int) -> bytearray:
        nonlocal room
        room -= size
        if room < 0:
            raise ValueError("its tensors are larger than the file")
        return bytearray(size)

    if content[:1] != pickle.PROTO or _Reader(stream, reserve).load() != _LEGACY_MAGIC:
        raise ValueError("not written by torch.save")
    readers = [_Reader(stream, reserve) for _ in range(4)]
    _, _, result, keys = (reader.load() for reader in readers)
    buffers = readers[2].buffers
    if sorted(keys) != sorted(buffers):
        raise ValueError("some tensors have no data")
    for key in keys:
        buffer, dtype = buffers[key]
        (count,) = struct.unpack("<q", stream.read(8))
        if count * dtype.itemsize != len(buffer) or stream.readinto(buffer) != len(buffer):
            raise ValueError("a tensor's data is incomplete")
    return result


def read(path: Path) -> Any:
    with path.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
    return _read_zip(path) if is_zip else _read_legacy(path.read_bytes())


class _Writer(pickle._Pickler):
    write: Callable[[bytes], None]
    memo: dict[int, Any]

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, Name):
            self.write(
                pickle.GLOBAL + "{}\n{}\n".format(*(x.replace("\n", "") for x in (obj.module, obj.name))).encode()
            )
        elif not isinstance(obj, Record) or id(obj) in self.memo:
            super().save(obj, save_persistent_id)  # type: ignore[misc]
        elif obj.called and not (obj.maker.name in _PLAIN_DATA and obj.maker.module.split(".")[0] in _PLAIN_MODULES):
            warn(f"the checkpoint holds a call of {obj.maker}, which is code. It is written as None.")
            self.save(None)
        else:
            self._save_record(obj)

    def _save_record(self, record: Record) -> None:
        self.save(record.maker)
        self.save(tuple(record.args))
        self.write(pickle.REDUCE if record.called else pickle.NEWOBJ)
        self.memoize(record)  # type: ignore[attr-defined]
        for element in record.elements:
            self.save(element)
            self.write(pickle.APPEND)
        for key, value in record.entries:
            self.save(key)
            self.save(value)
            self.write(pickle.SETITEM)
        if record.state is not None:
            self.save(record.state)
            self.write(pickle.BUILD)


def to_bytes(content: Any) -> bytes:
    """What `torch.save` writes, with the records of `read` as they were."""
    stream = io.BytesIO()
    torch.save(content, stream, pickle_module=SimpleNamespace(Pickler=_Writer, __name__="pickle"))
    return stream.getvalue()
