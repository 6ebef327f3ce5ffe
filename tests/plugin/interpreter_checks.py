"""Small kernels under the interpreter, held against torch. test_interpreter.py runs this file.

Each check runs twice: as Triton interprets it with our numerics, and then with our shortcuts too.
"""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from harness.plugin.interpreter import language, narrow_floats, shortcuts

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
NARROW = (torch.bfloat16, *FLOAT8)

narrow_floats.install()
language.install()


@pytest.fixture(scope="module", autouse=True, params=["plain", "with shortcuts"])
def _interpreter(request):
    if request.param == "with shortcuts":
        shortcuts.install()


def every_value(dtype):
    bits = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return bits.view(dtype)


def random(*shape, dtype, seed=0):
    return (3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(dtype)


def assert_same(ours, torchs):
    torch.testing.assert_close(ours.double(), torchs.double(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def cast_kernel(source, target, SIZE: tl.constexpr, ROUNDING: tl.constexpr):
    places = tl.arange(0, SIZE)
    tl.store(target + places, tl.load(source + places).to(target.dtype.element_ty, fp_downcast_rounding=ROUNDING))


def cast(values, dtype, rounding=None):
    target = torch.empty(len(values), dtype=dtype)
    cast_kernel[(1,)](values, target, len(values), rounding)
    return target


@pytest.mark.parametrize("dtype", NARROW)
def test_every_value_widens_exactly(dtype):
    assert_same(cast(every_value(dtype), torch.float32), every_value(dtype).float())


@pytest.mark.parametrize("dtype", NARROW)
def test_narrowing_rounds_to_even_at_and_beside_every_tie(dtype):
    values = every_value(dtype).float().nan_to_num(0, 0, 0).sort().values
    ties = values / 2 + values.roll(1) / 2
    near = torch.cat([values, ties, ties.nextafter(values), ties.nextafter(values.roll(1))])
    assert_same(cast(near, dtype), near.to(dtype))


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16])
def test_fp8_saturates(source, dtype):
    largest = torch.finfo(dtype).max
    assert_same(cast(every_value(source), dtype), every_value(source).float().clamp(-largest, largest).to(dtype))


def test_rounding_towards_zero_cuts_the_bits_off():
    values = random(1024, dtype=torch.float32)
    assert_same(cast(values, torch.bfloat16, "rtz"), (values.view(torch.int32) & -65536).view(torch.float32))


def test_integers_become_the_same_numbers():
    values = torch.arange(-512, 512, dtype=torch.int32)
    assert_same(cast(values, torch.bfloat16), values.bfloat16())


@triton.jit
def arithmetic_kernel(left, right, results):
    places = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(left + places)
    y = tl.load(right + places, mask=places % 8 != 7, other=1.5)
    tl.store(results + places, x * x)  # The next line has the same types, and other operands.
    tl.store(results + 256 + places, x * y)
    tl.store(results + 512 + places, 0.5 - (x + y))
    tl.store(results + 768 + places, tl.where(x < y, -x, tl.abs(y)))
    tl.store(results + 1024 + places, tl.maximum(x, y) / y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_arithmetic_and_comparisons(dtype):
    x = random(256, dtype=dtype)
    y = random(256, dtype=dtype, seed=1)
    results = torch.empty(5, 256, dtype=dtype)
    arithmetic_kernel[(4,)](x, y, results)
    y[7::8] = 1.5
    expected = [x * x, x * y, 0.5 - (x + y), torch.where(x < y, -x, y.abs()), x.maximum(y) / y]
    assert_same(results, torch.stack(expected))


@triton.jit
def dot_kernel(left, right, product):
    places = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(product + places, tl.dot(tl.load(left + places), tl.load(right + places)))


@pytest.mark.parametrize("dtype", [*NARROW, torch.float16])
def test_a_dot_accumulates_in_float32(dtype):
    left = random(32, 32, dtype=dtype)
    right = random(32, 32, dtype=dtype, seed=1)
    product = torch.empty(32, 32)
    dot_kernel[(1,)](left, right, product)
    torch.testing.assert_close(product, left.float() @ right.float(), atol=1e-4, rtol=0)


@triton.jit
def reduction_kernel(source, results):
    values = tl.load(source + tl.arange(0, 1024))
    tl.store(results, tl.sum(values))
    tl.store(results + 1, tl.max(-values))


def test_reductions_of_bfloat16():
    values = random(1024, dtype=torch.bfloat16).abs()
    results = torch.empty(2, dtype=torch.bfloat16)
    reduction_kernel[(1,)](values, results)
    assert_same(results, torch.stack([values.sum(), (-values).max()]))


@triton.autotune([triton.Config({"SIZE": 4}), triton.Config({"SIZE": 8})], key=[])
@triton.jit
def logic_kernel(results, wanted, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    if wanted and SIZE > 1:
        mask = (places > 1 and places < 4) or not (places < 7)
        tl.store(results + places, libdevice.log1p(places.to(tl.float32)), mask=mask)


def test_logic_is_elementwise_in_an_autotuned_kernel_that_calls_libdevice():
    results = torch.zeros(8)
    logic_kernel[(1,)](results, False)
    assert not results.any()
    logic_kernel[(1,)](results, True)
    torch.testing.assert_close(results, torch.tensor([0, 0, 2, 3, 0, 0, 0, 7]).log1p())


@triton.jit
def counter_kernel(results):
    for row in range(1, 4):
        tl.store(results + row, (row.to(tl.float32) + 0.5) * 2)


def test_a_loops_counter_has_the_methods_of_a_tensor():
    results = torch.zeros(4)
    counter_kernel[(1,)](results)
    assert results.tolist() == [0, 3, 5, 7]


@triton.jit
def lookup_kernel(rows, results):
    tl.store(results + tl.program_id(0), tl.load(rows + tl.program_id(0)))


def test_a_grid_function_may_put_a_tensor_among_the_arguments():
    rows = torch.tensor([7, 8, 9])

    def grid(arguments):
        arguments["rows"] = rows
        return (len(rows),)

    results = torch.zeros(3, dtype=torch.int64)
    lookup_kernel[grid](None, results)
    assert results.tolist() == [7, 8, 9]
