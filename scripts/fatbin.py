"""Blanks the GPU code of a library that one architecture never loads. Every offset stays, and zeros compress away."""

import re
import struct
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MAGIC = struct.pack("<I", 0xBA55ED50)
CONTAINER = struct.Struct("<6xHQ")  # The sizes of its header and of its images.
IMAGE = struct.Struct("<H2xIQ12xI")  # Its kind, the sizes of its header and of its code, and its architecture.
PTX = 1
MACHINE_CODE = 2


@dataclass(frozen=True)
class Image:
    kind: int
    arch: int
    start: int
    size: int


def containers(section: bytes) -> Iterator[list[Image]]:
    """Yields, for each source file, the same kernels as built for several architectures."""
    position = section.find(MAGIC)
    while position >= 0:
        header_size, images_size = CONTAINER.unpack_from(section, position)
        position += header_size
        end = position + images_size
        images = []
        while position < end:
            kind, header_size, code_size, arch = IMAGE.unpack_from(section, position)
            images.append(Image(kind, arch, position + header_size, code_size))
            position += header_size + code_size
        yield images
        position = section.find(MAGIC, end)


def loaded_on(arch: int, images: list[Image]) -> list[Image]:
    """Picks machine code of the same major version. Only where there is none does the driver compile PTX."""
    not_newer = [image for image in images if image.arch <= arch]
    native = [image for image in not_newer if image.kind == MACHINE_CODE and image.arch // 10 == arch // 10]
    return native or [image for image in not_newer if image.kind == PTX]


def keep_only(arch: int, library: Path) -> None:
    sections = subprocess.run(["readelf", "-SW", library], capture_output=True, text=True, check=True).stdout
    offset, size = (int(number, 16) for number in re.findall(r"\.nv_fatbin +\w+ +\w+ (\w+) (\w+)", sections)[0])
    with library.open("r+b") as file:
        file.seek(offset)
        for images in containers(file.read(size)):
            for image in set(images) - set(loaded_on(arch, images)):
                file.seek(offset + image.start)
                file.write(bytes(image.size))
