import shutil
import struct

from harness.engine.build import find_build
from scripts import fatbin, pack


def container(*images):
    body = b"".join(struct.pack("<H2xIQ12xI32x", kind, 64, 8, arch) + b"codecode" for kind, arch in images)
    return fatbin.MAGIC + struct.pack("<HHQ", 1, 16, len(body)) + body


def test_a_gpu_keeps_its_machine_code_or_else_the_ptx_that_it_can_compile():
    section = container((2, 80), (2, 90), (1, 80), (2, 100)) + bytes(8) + container((2, 80), (1, 80), (1, 100))
    kept = [fatbin.loaded_on(90, images) for images in fatbin.containers(section)]
    assert [[(image.kind, image.arch) for image in images] for images in kept] == [[(2, 90)], [(1, 80)]]
    assert {section[image.start : image.start + image.size] for images in kept for image in images} == {b"codecode"}


def test_a_real_library_changes_only_by_zeros(tmp_path):
    source = find_build(None).folder / "_flashmla_C.abi3.so"
    library = tmp_path / source.name
    shutil.copy(source, library)
    fatbin.keep_only(90, library)
    before, after = source.read_bytes(), library.read_bytes()
    assert len(after) == len(before) and before.count(0) < after.count(0) < len(after)
    assert int.from_bytes(before) & int.from_bytes(after) == int.from_bytes(after)


def test_what_is_packed_is_pinned_and_every_cuda_test_is_packed():
    pinned = {line.partition("==")[0] for line in (pack.ROOT / "requirements.txt").read_text().splitlines()}
    assert set(pack.PACKAGES.split()) <= pinned
    tests = pack.ROOT / "tests"
    on_cuda = {str(path.relative_to(tests)) for path in tests.glob("*/*.py") if "\n@on_each_device" in path.read_text()}
    assert on_cuda == set(pack.CUDA_TESTS)
