"""The frames of an episode as a GIF or an MP4."""

import io
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from jppo.core.errors import InputError
from jppo.core.optional import require

MOST_FPS = 50  # browsers show a faster GIF slowly
_SMALLEST_PICTURE = 200

Encode = Callable[[Iterable[np.ndarray], float], bytes]


def encoder_for(ending: str) -> Encode:
    """The function from frames and their rate to a file with that ending."""
    if ending.lower() == ".gif":
        return as_gif
    if ending.lower() != ".mp4":
        raise InputError(f"A video's name must end in .mp4 or .gif; got {ending!r}.")
    require("av", "Writing an MP4", "render")
    return as_mp4


def as_gif(frames: Iterable[np.ndarray], fps: float) -> bytes:
    first, *others = images = [image.quantize() for image in _images(frames)]
    # A GIF counts in hundredths of a second, so rounding each frame alike would change its speed.
    durations = np.diff(10 * np.round(np.arange(len(images) + 1) * 100 / fps)).tolist()
    data = io.BytesIO()
    duration = durations if others else durations[0]
    first.save(data, "GIF", save_all=True, append_images=others, duration=duration, loop=0)
    return data.getvalue()


def as_mp4(frames: Iterable[np.ndarray], fps: float) -> bytes:
    """H.264 in the pixel format that every player knows, which needs sides of even length."""
    av, data = require("av", "Writing an MP4", "render"), io.BytesIO()
    with av.open(data, "w", format="mp4") as file:
        stream = file.add_stream("libx264", rate=Fraction(fps).limit_denominator(1000))
        stream.pix_fmt = "yuv420p"
        for i, image in enumerate(_images(frames)):
            if i == 0:
                stream.width, stream.height = (side + side % 2 for side in image.size)
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())
    return data.getvalue()


def _images(frames: Iterable[np.ndarray]) -> Iterator[Any]:
    """From RGB arrays of bytes or floats to images of the first's size, enlarged if it is small."""
    from PIL import Image

    size = None
    for pixels in frames:
        if pixels.dtype.kind == "f":
            pixels = np.clip(pixels * (255 if pixels.max() <= 1 else 1), 0, 255)
        zoom = -(-_SMALLEST_PICTURE // max(pixels.shape[:2]))
        size = size or (zoom * pixels.shape[1], zoom * pixels.shape[0])
        image = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
        yield image.resize(size, Image.Resampling.NEAREST)
