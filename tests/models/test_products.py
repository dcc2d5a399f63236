"""oneDNN's products, on any x86 processor, against the same in float64."""

import pytest
import torch
from torch import nn

from cryobench.models import products
from cryobench.models.products import quick_products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
CASES = {
    "mm": (torch.mm, [(300, 200), (200, 150)]),
    "transposed": (lambda a, b: a.T @ b.T, [(200, 300), (150, 200)]),
    "strided": (lambda a, b: a[::2, ::2] @ b[::2, 1::2], [(600, 400), (400, 300)]),
    "repeated": (lambda a, b: a @ b.expand(200, -1), [(300, 200), (1, 150)]),
    "overlapping": (lambda a, b: a @ b.unfold(0, 150, 1), [(300, 200), (349,)]),
    "linear": (nn.functional.linear, [(3, 100, 200), (150, 200), (150,)]),
    "addend": (torch.addmm, [(300, 1), (300, 200), (200, 150)]),
    "bmm": (torch.bmm, [(3, 300, 200), (3, 200, 150)]),
    "in place": (
        lambda t, a, b: t.clone().baddbmm_(a, b),
        [(2, 300, 150), (2, 300, 200), (2, 200, 150)],
    ),
}


@pytest.fixture
def calls(monkeypatch):
    made, product = [], products._product
    counted = lambda *given: made.append(1) or product(*given)  # noqa: E731
    monkeypatch.setattr(products, "has_slow_blas", lambda: True)
    monkeypatch.setattr(products, "_product", counted)
    monkeypatch.setitem(products.KERNELS, "mm", counted)
    return made


def outcome(function, shapes, dtype):
    torch.manual_seed(0)
    given = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    result = function(*given)
    gradients = torch.autograd.grad(result, given, torch.randn(result.shape).to(dtype))
    return [values.double() for values in (result, *gradients)]


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_torchs_own(calls, name):
    with quick_products():
        expected = outcome(*CASES[name], torch.float64)
        assert not calls
        found = outcome(*CASES[name], torch.float32)
    assert calls
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_small_scaled_or_misshapen_products_are_left_to_torch(calls):
    left, right = torch.randn(300, 200), torch.randn(200, 150)
    with quick_products():
        found = left[:8] @ right, torch.addmm(right[0], left, right, beta=2, alpha=3)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            left @ left
    assert not calls
    assert torch.equal(found[0], left[:8] @ right)
    assert torch.equal(found[1], torch.addmm(right[0], left, right, beta=2, alpha=3))


def test_torch_is_left_as_it_was_even_after_nested_blocks(calls):
    matrix = torch.randn(256, 256)
    with quick_products():
        with quick_products():
            matrix @ matrix
        matrix @ matrix
    matrix @ matrix
    assert len(calls) == 2


def test_blocks_may_end_in_any_order_as_those_of_two_threads_do(calls):
    matrix, first, second = torch.randn(256, 256), quick_products(), quick_products()
    expected = matrix[:2] @ matrix
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert torch.equal(matrix[:2] @ matrix, expected)
        matrix @ matrix
    matrix @ matrix
    assert len(calls) == 1
