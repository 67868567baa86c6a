"""Data as people keep it, written by the libraries that they write it with."""

import wave
from pathlib import Path

import numpy as np
from PIL import Image

from bittrue.files.samples import InputFiles
from bittrue.importer.data import reader
from bittrue.simulator.loading.provided_modules import provided


def save_image(path, pixels, **options):
    """`pixels` has its channels first."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1)).save(path, **options)


def save_sound(path, samples, width=2, rate=16000):
    """`samples` is (channels, frames)."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as sound:
        sound.setparams((len(samples), width, rate, 0, "NONE", ""))
        sound.writeframes(b"".join(int(x).to_bytes(width, "little", signed=width > 1) for x in samples.T.ravel()))


def save_by_class(folder, inputs, labels, names, save=save_image, suffix=".png"):
    """Returns the order in which the folder holds the inputs. `names` are sorted."""
    for name in names:
        Path(folder, name).mkdir(parents=True)
    for index, (x, label) in enumerate(zip(inputs, labels)):
        save(Path(folder, names[label], f"{index:04}{suffix}"), x)
    return np.argsort(labels, kind="stable")


def inputs_at(path, shape, layout="chw"):
    files = InputFiles(reader.read_data(path, provided).inputs, layout=layout)
    return np.concatenate([x for (x,) in files.raw_batches([shape], rows=2)])


def labels_at(path, count):
    return np.concatenate(list(reader.read_labels(path, [], count, provided).batches(2)))
