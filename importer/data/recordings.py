"""Image and WAV files, as the integers that they store. Whatever would need a conversion or a guess is refused."""

import re
import wave
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bittrue.files import InputError, existing, place, reading, values
from bittrue.files.forms import BY_DATASET, Images, Recording, Sounds
from bittrue.files.stored import StoredArray, regrouped
from bittrue.files.values import Array

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # some of the others start programs
_EIGHT_BIT_MODES = ("L", "LA", "RGB", "RGBA")
_WIDE_MODES = ("I", "I;16", "I;16L", "I;16B", "F")
_OTHER_DEPTH = re.compile(r"[A-Za-z]+;(2|4|15|16)\D*")  # Pillow's name for pixels that it scales to 8 bits
_EXIF_ORIENTATION = 0x0112


class Decoded(NamedTuple):
    samples: Array  # with the channels last
    encoding: str  # in words. It must be the same for all the files of a folder.


def _is_rescaled(image: "ImageFile") -> bool:
    """Whether Pillow would scale the stored integers to another range. It tells that only before it has loaded them."""
    for decoder, _, _, arguments in image.tile:
        raw_mode, *more = arguments if isinstance(arguments, tuple) else (arguments,)
        if decoder in ("ppm", "ppm_plain") and more:
            return more[-1] != (65535 if image.mode == "I" else 255)  # the file's largest value
        if image.mode in _EIGHT_BIT_MODES and _OTHER_DEPTH.fullmatch(str(raw_mode)):
            return True
    return False


def _require_one_reading(image: "ImageFile") -> None:
    if image.mode == "1":
        raise InputError(
            "has one bit to a pixel, which can stand for 0 and 1 or for 0 and 255. Save it as an 8-bit grey image."
        )
    if image.mode not in (*_EIGHT_BIT_MODES, *_WIDE_MODES, "P"):
        raise InputError(f"has pixels of the kind {image.mode}. Save it as a grey or an RGB image.")
    if _is_rescaled(image):
        raise InputError(
            "has a bit depth that Pillow would change. Save it with 8 bits to a channel or as 16-bit grey, or read it "
            f"{BY_DATASET}."
        )
    if getattr(image, "is_animated", False):  # only formats that can hold several frames have that attribute
        raise InputError("holds several frames. Save each as an image of its own.")
    orientation = image.getexif().get(_EXIF_ORIENTATION)
    if orientation in range(2, 9):
        raise InputError(
            f"has the EXIF orientation {orientation}, so it can be read as it is stored, or turned as a viewer shows "
            "it. Save it without that tag, after PIL.ImageOps.exif_transpose if it is to be turned."
        )


def decode_image(path: Path) -> Decoded:
    try:
        from PIL import Image
    except ImportError as error:
        raise InputError(f"{path}: reading images needs Pillow. Install it with: pip install pillow") from error

    existing(path, "image")
    with reading(path, "an image"), place(path), Image.open(path, formats=_PILLOW_FORMATS) as image:
        values.check_size((image.height, image.width))
        _require_one_reading(image)
        has_palette = image.mode == "P"
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB") if has_palette else image)
    pixels = np.atleast_3d(pixels).astype(pixels.dtype.name, copy=False)  # in this machine's byte order
    return Decoded(pixels, f"{pixels.dtype.name} pixels")


def _pcm_samples(content: bytes, width: int) -> Array:
    """WAV stores 8-bit samples unsigned, and wider ones signed. `wave` gives them in this machine's byte order."""
    if width != 3:
        return np.frombuffer(content, np.uint8 if width == 1 else f"i{width}")
    triples = np.frombuffer(content, np.uint8).reshape(-1, 3)
    in_high_bytes = np.pad(triples, ((0, 0), (1, 0))).view("<i4")
    return in_high_bytes.ravel() >> 8


def decode_sound(path: Path) -> Decoded:
    existing(path, "WAV file")
    with reading(path, "a WAV file"), place(path):
        try:
            with wave.open(str(path)) as sound:
                channels, width, rate, frames, _, _ = sound.getparams()
                values.check_size((frames, channels))
                content = sound.readframes(frames)
        except wave.Error as error:
            raise InputError(
                f"is no WAV file of plain integers ({error}). Floats, compressed sound and, before Python 3.12, the "
                f"extensible format are not read. Save it as 16-bit PCM, or read it {BY_DATASET}."
            ) from error
        if len(content) != frames * channels * width:
            raise ValueError(f"it has fewer than the {frames} frames that its header states")
        samples = _pcm_samples(content, width).reshape(frames, channels)
    return Decoded(samples, f"{8 * width} bits at {rate} Hz")


@dataclass(frozen=True)
class RecordedArray(StoredArray):
    """One input for each file. A file is decoded whenever it is needed."""

    files: Sequence[Path]
    decode: Callable[[Path], Decoded]
    encoding: str

    def _checked(self, file: Path) -> Array:
        assert isinstance(self.form, Recording)
        samples, encoding = self.decode(file)
        if samples.shape != self.shape[1:]:
            raise InputError(
                f"{file}: is {self.form.size_in_words(samples.shape)}, and {self.files[0]} is "
                f"{self.form.size_in_words(self.shape[1:])}. Nothing is resized or converted unasked. Save them all in "
                f"the model's size, or prepare them {BY_DATASET}."
            )
        if encoding != self.encoding:
            raise InputError(f"{file}: has {encoding}, and {self.files[0]} has {self.encoding}. Save them all alike.")
        return samples

    def pieces(self, rows: int) -> Iterator[Array]:
        return regrouped((self._checked(file)[None] for file in self.files), rows)


def _recorded(path: Path, files: Sequence[Path], decode: Callable[[Path], Decoded], form: Recording) -> StoredArray:
    first, encoding = decode(files[0])
    shape = (len(files), *first.shape)
    return RecordedArray(path, None, shape, first.dtype, files, decode, encoding, is_batch=True, form=form)


def images(path: Path, files: Sequence[Path]) -> StoredArray:
    """`path` is the folder of these files, or the only one of them."""
    return _recorded(path, files, decode_image, Images(str(files[0])))


def sounds(path: Path, files: Sequence[Path]) -> StoredArray:
    return _recorded(path, files, decode_sound, Sounds(str(files[0])))
