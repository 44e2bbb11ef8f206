"""Knows the ways in which people store MNIST, and reads each as `image_raw` and `label`."""

import contextlib
import io
from collections.abc import Collection, Mapping
from typing import Self

import numpy as np

from yarn_bootstrap.data.blocks import Block, Cells, Decoded, ReadOptions
from yarn_bootstrap.data.coerce import fit
from yarn_bootstrap.data.features import BYTES, Feature
from yarn_bootstrap.data.formats.scan import Scanner
from yarn_bootstrap.data.reader import Reader
from yarn_bootstrap.data.splits import Plan
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.names import names_of

SAMPLE = "package://yarn_bootstrap/data/sample"
SIDE, PIXELS, CLASSES = 28, 784, 10

_IMAGE_NAMES = ("image_raw", "image", "image/encoded", "image.bytes", "img", "features", "pixels")
_LABEL_NAMES = ("label", "image/class/label", "labels", "class", "target", "digit", "y")
_RAW_TYPES = {PIXELS: "u1", 4 * PIXELS: "<f4", 8 * PIXELS: "<f8"}
_ENOUGH_LABELS = 50


class MnistReader(Reader):
    """A Reader that always gives `image_raw`, 784 uint8 pixels, and `label`, an int64 from 0 to 9."""

    def __init__(self, plan: Plan, *, skip_bad: bool = False, options: ReadOptions | None = None) -> None:
        super().__init__(plan, skip_bad=skip_bad, options=options)
        stored = self.features
        self._images, self._label = self._choose(stored)
        # A column of text is read as float64, since its first rows may hide that it has fractions.
        wanted = dict.fromkeys([*self._images, self._label], Feature("float64"))
        self._want(wanted | ({self._images[0]: stored[self._images[0]]} if len(self._images) == 1 else {}))
        self.features = {"image_raw": Feature("uint8", [PIXELS]), "label": Feature("int64")}
        self.partition_columns = []

    def select(self, names: Collection[str], mark_nulls: bool = False) -> Self:
        """A digit is read whole."""
        return self

    def _choose(self, stored: Mapping[str, Feature]) -> tuple[list[str], str]:
        """The names of the image, or of its 784 columns, and of the label."""
        lower = {name.lower(): name for name in stored}
        label = next((lower[name] for name in _LABEL_NAMES if name in lower), None)
        others = [name for name in stored if name != label and name not in self.partition_columns]
        images = [name for name in others if stored[name].size == PIXELS]
        known = [lower[name] for name in _IMAGE_NAMES if name in lower]
        image = next((n for n in known if n in images or stored[n].dtype == BYTES or stored[n].variable), None)
        if label and (image or len(images) == 1):
            return [image or images[0]], label
        if label and len(others) == PIXELS:
            return others, label
        if label and len(pixels := [name for name in others if name.lower().startswith("pixel")]) == PIXELS:
            return pixels, label
        if not label and len(others) == PIXELS + 1:
            label = self._label_column(others[0], others[-1])
            return [name for name in others if name != label], label
        raise DataError(
            f"cannot read {self.plan.files[0].uri} as MNIST\n"
            f"  It has these features: {names_of(f'{name} ({feature})' for name, feature in stored.items())}\n"
            "  MNIST needs a `label`, and an image of 784 pixels such as `image_raw` or `image`."
        )

    def _label_column(self, first: str, last: str) -> str:
        """One is the label and the other a corner, which is nearly always 0. Sorted data starts with 0 in both."""
        scanner = Scanner(self._options, dict.fromkeys((first, last), Feature("float64")))
        inked = {first: 0, last: 0}
        for file in self.plan.files:
            with contextlib.closing(scanner.scan(file)) as blocks:
                for block in blocks:
                    for name, cells in block.decode().cells.items() if isinstance(block, Block) else ():
                        if name in inked:
                            inked[name] += int(np.count_nonzero(cells.values))
                    if max(inked.values()) >= _ENOUGH_LABELS:
                        break
            if max(inked.values()) >= _ENOUGH_LABELS:
                break
        if max(inked.values()) <= 3 * min(inked.values()):
            raise DataError(
                f"cannot read {self.plan.files[0].uri} as MNIST\n"
                "  The label could be the first column or the last. Add a header that calls it `label`."
            )
        return max(inked, key=inked.__getitem__)

    def _columns(self, decoded: Decoded, rows: int) -> dict[str, np.ndarray]:
        cells = {name: decoded.cells.get(name) or Cells.missing(rows) for name in self._wanted}
        name, bad = self._images[0], decoded.bad
        if len(self._images) > 1:
            columns = [fit(name, self._wanted[name], cells[name], bad) for name in self._images]
            images = _as_pixels(np.stack(columns, axis=1), bad)
        elif cells[name].values.dtype == BYTES:
            images = _decode_images(name, fit(name, Feature(BYTES), cells[name], bad).tolist(), bad)
        else:
            images = _as_pixels(fit(name, Feature(cells[name].values.dtype, [PIXELS]), cells[name], bad), bad)
        return {"image_raw": images, "label": _as_labels(self._label, cells[self._label], bad)}


def _as_pixels(images: np.ndarray, bad: dict[int, str]) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    if images.dtype == np.int8:
        return images.view(np.uint8)  # Java has no unsigned bytes
    if images.dtype.kind == "f":
        images = np.rint(np.where(images.max(axis=1, keepdims=True) <= 1, images * 255, images))
    sound = (images.min(axis=1) >= 0) & (images.max(axis=1) <= 255)
    for row in np.flatnonzero(~sound).tolist():
        bad.setdefault(row, "The image's pixels are neither from 0 to 255 nor from 0 to 1.")
    return np.where(sound[:, None], images, 0).astype(np.uint8)


def _decode_images(name: str, stored: list[bytes], bad: dict[int, str]) -> np.ndarray:
    if not bad and set(map(len, stored)) == {PIXELS}:
        images = np.frombuffer(bytearray().join(stored), np.uint8).reshape(-1, PIXELS)
        if not (images[:, 0] == 0x89).any() and not (images[:, 0] == 0xFF).any():  # none can be PNG or JPEG
            return images
    images = np.zeros((len(stored), PIXELS), np.uint8)
    for row, data in enumerate(stored):
        if row not in bad:
            try:
                images[row] = _decode_image(data)
            except ValueError as error:
                bad[row] = f"Feature {name!r} {error}."
    return images


def _decode_image(data: bytes) -> np.ndarray:
    if data.startswith((b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff\xe0")):
        return _decode_picture(data)
    if len(data) not in _RAW_TYPES:
        raise ValueError(f"has {len(data):,} bytes, and is neither 784 pixels nor a PNG")
    pixels = np.frombuffer(data, _RAW_TYPES[len(data)])
    if pixels.itemsize > 1 and 0 < (whole := pixels.view(f"<u{pixels.itemsize}")).max() <= 255:
        pixels = whole  # as floats these would all be next to nothing
    bad: dict[int, str] = {}
    image = _as_pixels(pixels[None], bad)[0]
    if bad:
        raise ValueError("has pixels that are neither from 0 to 255 nor from 0 to 1")
    return image


def _decode_picture(data: bytes) -> np.ndarray:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]) as picture:
            if picture.size != (SIDE, SIDE):
                raise ValueError(f"is a picture of {picture.width} by {picture.height} pixels, not 28 by 28")
            return np.asarray(picture if picture.mode == "L" else picture.convert("L")).ravel()
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"is a damaged picture ({error})") from error


def _as_labels(name: str, cells: Cells, bad: dict[int, str]) -> np.ndarray:
    if cells.values.dtype != BYTES and (cells.counts == CLASSES).any():
        starts, one_hot = cells.bounds()[:-1], cells.counts == CLASSES
        hot = cells.values[starts[one_hot, None] + np.arange(CLASSES)]
        for row in np.flatnonzero(one_hot)[((hot == 1).sum(axis=1) != 1) | ((hot != 0).sum(axis=1) != 1)].tolist():
            bad.setdefault(row, f"Feature {name!r} has ten values, but is not in one-hot form.")
        values, keep = cells.values.astype(np.float64), ~np.repeat(one_hot, np.maximum(cells.counts, 0))
        values[starts[one_hot]], keep[starts[one_hot]] = hot.argmax(axis=1), True
        cells = Cells(values[keep], np.where(one_hot, 1, cells.counts))
    labels = fit(name, Feature("int64"), cells, bad)
    for row in np.flatnonzero((labels < 0) | (labels >= CLASSES)).tolist():
        bad.setdefault(row, f"Feature {name!r} is {labels[row]}, and a label is from 0 to 9.")
    return labels
