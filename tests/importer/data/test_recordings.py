"""Images and WAV files are their stored integers, alone and in folders."""

import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bittrue import BittrueError, BittrueWarning
from bittrue.importer.data.reader import read_data, read_labels

from helpers.data_files import inputs_at, labels_at, save_by_class, save_image, save_sound

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 6), np.uint8)
RGB = PIXELS[:3]
GREY = PIXELS[:1]


@pytest.mark.parametrize("name", ["x.png", "x.BMP", "x.tiff", "x.ppm", "x.webp"])
def test_an_image_takes_the_models_layout(name):
    save_image(name, RGB, lossless=True)
    for layout in ("chw", "hwc"):  # which is about arrays and tables
        assert np.array_equal(inputs_at(name, (3, 5, 6), layout)[0], RGB)
        assert np.array_equal(inputs_at(name, (5, 6, 3), layout)[0], RGB.transpose(1, 2, 0))


@pytest.mark.parametrize("shape", [(1, 5, 6), (5, 6, 1), (5, 6), (30,)])
@pytest.mark.parametrize("pixels", [GREY, GREY * np.uint16(255)], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize("name", ["x.png", "x.tif"])
def test_grey(name, pixels, shape):
    save_image(name, pixels)
    assert np.array_equal(inputs_at(name, shape)[0], pixels.reshape(shape))


def test_alpha_is_a_channel_and_a_palette_stands_for_its_colours():
    save_image("alpha.png", PIXELS)
    assert np.array_equal(inputs_at("alpha.png", (4, 5, 6))[0], PIXELS)
    with pytest.raises(BittrueError, match="RGB and alpha"):
        inputs_at("alpha.png", (3, 5, 6))
    palette = np.random.default_rng(1).integers(0, 256, (256, 3), np.uint8)
    image = Image.fromarray(GREY[0])
    image.putpalette(palette.tobytes())
    image.save("palette.png")
    assert np.array_equal(inputs_at("palette.png", (5, 6, 3))[0], palette[GREY[0]])


def png(depth, colour_type, row):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 6, 5, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress((b"\0" + row) * 5)) + chunk(b"IEND")


def turned(name):
    exif = Image.Exif()
    exif[0x0112] = 3
    save_image(name, RGB, exif=exif)


def animated(name):
    save_image(name, RGB, save_all=True, append_images=[Image.new("RGB", (6, 5))])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("x.png", lambda name: save_image(name, RGB.transpose(0, 2, 1)), r"6x5 \(height x width\).*\(3, 5, 6\)"),
        ("x.png", lambda name: save_image(name, GREY), "1 channel"),
        ("x.png", lambda name: Path(name).write_bytes(png(16, 2, bytes(range(36)))), "bit depth"),
        ("x.png", lambda name: Path(name).write_bytes(png(4, 0, b"abc")), "bit depth"),
        ("x.pgm", lambda name: Path(name).write_bytes(b"P5 6 5 16\n" + bytes(30)), "bit depth"),
        ("x.png", lambda name: Image.new("1", (6, 5)).save(name), "0 and 1 or for 0 and 255"),
        ("x.jpg", lambda name: Image.new("CMYK", (6, 5)).save(name), "CMYK"),
        *[(name, turned, "EXIF orientation 3") for name in ("x.jpg", "x.png", "x.tif")],
        *[(name, animated, "several frames") for name in ("x.gif", "x.png", "x.tif")],
        ("x.png", lambda name: Path(name).write_bytes(png(8, 2, bytes(range(18)))[:50]), "cannot be read as an image"),
    ],
)
def test_refused_images(name, write, message):
    write(name)
    with pytest.raises(BittrueError, match=f"{name}: .*{message}"):
        inputs_at(name, (3, 5, 6))


def test_a_layout_that_the_shape_does_not_tell_is_refused():
    save_image("x.png", RGB[:, :3, :3])
    with pytest.raises(BittrueError, match="channels first and with them last"):
        inputs_at("x.png", (3, 3, 3))


def test_without_pillow(monkeypatch):
    save_image("x.png", RGB)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(BittrueError, match="pip install pillow"):
        inputs_at("x.png", (3, 5, 6))


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_sounds(width):
    low, high = (0, 255) if width == 1 else (-(2 ** (8 * width - 1)), 2 ** (8 * width - 1) - 1)
    samples = np.array([[low, high, 1], [high // 3, low // 3, 0]])
    save_sound("stereo.wav", samples, width)
    save_sound("mono.WAV", samples[:1], width)
    assert np.array_equal(inputs_at("stereo.wav", (2, 3))[0], samples)
    assert np.array_equal(inputs_at("stereo.wav", (3, 2))[0], samples.T)
    assert np.array_equal(inputs_at("mono.WAV", (3,)), samples[:1])
    with pytest.raises(BittrueError, match=r"stereo.wav: is a sound of 3 frames with 2 channel.*\(6,\)"):
        inputs_at("stereo.wav", (6,))


def test_refused_sounds():
    save_sound("x.wav", np.array([[1, 2, 3]]), 4)
    content = Path("x.wav").read_bytes()
    Path("float.wav").write_bytes(content[:20] + b"\3" + content[21:])
    Path("short.wav").write_bytes(content[:-4])
    with pytest.raises(BittrueError, match="float.wav: .*Save it as 16-bit PCM"):
        inputs_at("float.wav", (3,))
    with pytest.raises(BittrueError, match="short.wav: .*fewer than the 3 frames"):
        inputs_at("short.wav", (3,))
    save_sound("set/a.wav", np.array([[1, 2, 3]]))
    save_sound("set/b.wav", np.array([[1, 2, 3]]), rate=8000)
    with pytest.raises(BittrueError, match="b.wav: has 16 bits at 8000 Hz, and .*a.wav has 16 bits at 16000 Hz"):
        inputs_at("set", (3,))


def test_a_folders_classes_are_its_subfolders():
    for index, name in enumerate(["Zebra/1.PNG", "cat/b.png", "cat/a/deep.bmp", "dog/0.png"]):
        save_image(Path("set", name), PIXELS[index : index + 1])
    for name in (".DS_Store", "cat/._b.png", ".ipynb_checkpoints/x.png", "__MACOSX/x.png", "dog/Thumbs.db"):
        Path("set", name).parent.mkdir(exist_ok=True)
        Path("set", name).write_text("no image")
    Path("set/bird").mkdir()
    assert np.array_equal(inputs_at("set", (5, 6)), PIXELS)
    assert labels_at("set", 4).tolist() == [0, 2, 2, 3]

    Path("set/cat/c.heic").write_text("another type")
    with pytest.warns(BittrueWarning, match=r"1 file\(s\) of other types are left out: cat.c.heic"):
        assert len(inputs_at("set", (5, 6))) == 4


def test_a_folder_of_splits_is_not_taken_for_one_of_classes():
    for split in ("train", "test"):
        save_by_class(Path("set", split), [GREY, GREY], [0, 1], ["cat", "dog"])
    with pytest.raises(BittrueError, match="can be test, train or, one level down, cat, dog"):
        labels_at("set", 4)


def test_refused_folders():
    Path("set").mkdir()
    with pytest.raises(BittrueError, match="holds no files"):
        inputs_at("set", (5, 6))
    save_image("set/a.png", GREY)
    with pytest.raises(BittrueError, match="has no subfolders"):
        labels_at("set", 1)
    save_image("set/cat/b.png", GREY[:, :4])
    with pytest.raises(BittrueError, match="a.png: lies in no class"):
        labels_at("set", 2)
    with pytest.raises(BittrueError, match="b.png: is an image of 4x6.*a.png is an image of 5x6"):
        inputs_at("set", (5, 6))
    save_sound("set/c.wav", np.array([[1]]))
    with pytest.raises(BittrueError, match="both images and sounds"):
        inputs_at("set", (5, 6))


@pytest.mark.parametrize(
    ("suffix", "save"), [(".npy", np.save), (".csv", lambda path, x: np.savetxt(path, x.reshape(1, -1), "%d", ","))]
)
def test_a_folder_of_arrays_or_tables(suffix, save):
    order = save_by_class("set", PIXELS, [1, 0, 2, 0], "abc", save, suffix)
    assert np.array_equal(inputs_at("set", (5, 6)), PIXELS[order])
    assert labels_at("set", 4).tolist() == [0, 0, 1, 2]


def test_labels_beside_a_folder_are_paired_by_file_name():
    for number in (1, 2, 10):
        save_image(f"set/{number}.png", GREY)

    def labels(text, named):
        Path("y.csv").write_text(text)
        (found,) = read_labels(named, [read_data("set", dict)], 3, dict).batches(3)
        return found.tolist()

    assert labels("file,kind\nset\\2.png,4\nset\\1.png,3\nset\\10.png,5\nset\\11.png,6\n", "y.csv:kind") == [3, 5, 4]
    assert labels("id,kind\n1,ant\n2,bee\n10,cat\n", "y.csv:kind") == [0, 2, 1]
    with pytest.raises(BittrueError, match="has no row for 10.png"):
        labels("1.png,7\n2.png,8\n3.png,9\n", "y.csv:2")
    np.save("y.npy", [7, 8, 9])
    for named in ("y.csv", "y.npy"):
        with pytest.raises(BittrueError, match="10.png comes before 2.png"):
            labels("7\n8\n9\n", named)
