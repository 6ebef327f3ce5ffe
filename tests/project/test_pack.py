import os
import shutil
import struct
import subprocess
import sys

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


def test_on_a_gpu_the_pack_starts_only_with_the_cuda_runtime_of_its_kernels(tmp_path):
    assert pack.cuda_runtime(find_build(None).folder / pack.CORE_KERNELS).startswith("libcudart.so.1")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "torch.py").write_text("")
    (tmp_path / "site" / "harness.py").write_text("print('started')")
    (tmp_path / "nvidia-smi").touch(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable}

    pack.write_scripts(tmp_path, "libcudart.so.99")
    for script in ("kvharness", "run-tests"):
        done = subprocess.run([tmp_path / script], env=env, capture_output=True, text=True)
        assert (done.returncode, "needs libcudart.so.99" in done.stderr) == (2, True)
    pack.write_scripts(tmp_path, "libc.so.6")
    assert subprocess.check_output([tmp_path / "kvharness"], env=env) == b"started\n"
