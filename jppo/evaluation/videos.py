"""Frames of an episode as a GIF."""

import io
from collections.abc import Iterable

import numpy as np

_SMALLEST_PICTURE = 200


def as_gif(frames: Iterable[np.ndarray], fps: int) -> bytes:
    """`frames` are RGB arrays, of bytes or of floats. Small ones are enlarged."""
    from PIL import Image

    images = []
    for pixels in frames:
        if pixels.dtype.kind == "f":
            pixels = np.clip(pixels * (255 if pixels.max() <= 1 else 1), 0, 255)
        zoom = -(-_SMALLEST_PICTURE // max(pixels.shape[:2]))
        pixels = pixels.astype(np.uint8).repeat(zoom, axis=0).repeat(zoom, axis=1)
        images.append(Image.fromarray(pixels).convert("RGB").quantize())
    data = io.BytesIO()
    images[0].save(
        data, "GIF", save_all=True, append_images=images[1:], duration=1000 // fps, loop=0
    )
    return data.getvalue()
