"""Images as users give them: Pillow's objects, or the paths of files."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from intervene.errors import InputError

GivenImage = Image.Image | str | os.PathLike[str]


def is_image(value: object) -> bool:
    """Whether `value` is an image. Outside a conversation, a string is always text."""
    return isinstance(value, Image.Image | os.PathLike)


def is_image_prompt(value: object) -> bool:
    """Whether `value` is an image, or a pair of an image and a text."""
    return is_image(value[0] if isinstance(value, tuple) and len(value) == 2 else value)


def opened(image: GivenImage) -> Image.Image:
    """`image` itself, or that of a file, upright if a camera has marked it as turned."""
    if isinstance(image, Image.Image):
        return image
    try:
        with Image.open(_file_of(image)) as loaded:
            return ImageOps.exif_transpose(loaded)
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"The image {image} cannot be read: {error}") from error


def opened_for(processor: Any, image: GivenImage) -> Image.Image:
    """In RGB, unless the processor converts it: each has its own rule for transparent pixels."""
    converts = getattr(getattr(processor, "image_processor", processor), "do_convert_rgb", False)
    return opened(image) if converts else opened(image).convert("RGB")


def digest_of(image: GivenImage) -> str:
    """The same for images with the same content, wherever they are."""
    if isinstance(image, Image.Image):
        pixels = image if image.mode == "RGB" else image.convert("RGBA")
        return hashlib.sha256(f"{image.size} {image.mode}".encode() + pixels.tobytes()).hexdigest()
    with _file_of(image).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def with_digests(value: Any) -> Any:
    """An input, with a digest in place of each image, so that it can be compared as text."""
    if is_image(value):
        return digest_of(value)
    if isinstance(value, Mapping) and value.get("type") == "image":
        return [digest_of(value[key]) for key in ("image", "path", "url") if value.get(key)]
    if isinstance(value, dict):
        return {key: with_digests(part) for key, part in value.items()}
    return type(value)(map(with_digests, value)) if type(value) in (list, tuple) else value


def _file_of(image: object) -> Path:
    if not isinstance(image, str | os.PathLike):
        raise InputError(f"An image must be Pillow's, or a file's path, not {image!r:.60}.")
    file = Path(image).expanduser()
    if "://" in str(image) or not file.is_file():
        raise InputError(f"There is no image file {str(image)!r:.200}. Nothing is downloaded.")
    return file
