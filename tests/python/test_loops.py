"""Blocks and their loops, `dot ... from`, and exp2_bf16."""

import numpy as np
import pytest
import torch
from helpers import DEVICE, assert_same_bits, randn, tensor

import isobit


def run(text, *inputs):
    """The compiled kernel's result, which must be the reference's."""
    kernel = isobit.kernel(text)
    result = kernel(*inputs)
    assert_same_bits(result, kernel.reference(*inputs))
    return result


def test_a_loop_carries_several_values_over_a_loaded_range():
    text = """
    kernel k(x: f32[dyn T, L, 40], span: i64[T, 2]) -> (y: f32[T, 40]) {
      y[t, h] = {
        let mean = 0.0
        let count = 0
        for span[t, 0] <= l < span[t, 1] {
          count = count + 1
          mean = mean + (x[t, l, h] - mean) / f32(count)
        }
        return mean
      }
    }"""
    x = randn(4, 9, 40, dtype=torch.float32)
    y = run(text, x, tensor([[0, 9], [2, 5], [5, 2], [7, 11]]))
    expected = [x[0].mean(0), x[1, 2:5].mean(0), x[2, 0] * 0, x[3, 7:].sum(0) / 4]
    torch.testing.assert_close(y, torch.stack(expected))


def test_neighbours_may_take_different_turns():
    text = """
    fn fibonacci(n) = { let a = 0  let b = 1  for i < n { let c = a + b  a = b  b = c }  return a }
    kernel k(n: i64[N]) -> (y: i32[N]) { y[i] = i32(fibonacci(n[i]) + fibonacci(i % 3)) }"""
    counts = [5, -1, 20, 0, 1, 2, 30, 7, 7, 3, 9]
    numbers = [0, 1]
    while len(numbers) < 31:
        numbers.append(numbers[-1] + numbers[-2])
    expected = [numbers[max(n, 0)] + numbers[i % 3] for i, n in enumerate(counts)]
    assert run(text, tensor(counts)).tolist() == expected


def test_loops_nest_and_mix_with_reductions_lets_and_slices():
    text = """
    fn prefix(x[i], n) = { let total = 0.0  for i < n { total = total + x[i] }  return total }
    kernel k(x: f32[T, 24], w: bf16[16, 32]) -> (y: f32[T, 16]) {
      let before[t, i] = prefix(x[t, :], i)
      let code[t, i] = bf16(i % 5 - 2)
      y[t, n] = dot(i: code[t, i], w[n, i]) + sum(i < 24: before[t, i]) + {
        let total = 0.0
        for i < 3 {
          for i <= j < 3 { total = total + prefix(x[t, :], j) * max(h: x[t, h] + f32(j)) }
        }
        return total
      }
    }"""
    x, w = torch.randint(-4, 5, (3, 24)).float(), torch.randint(-4, 5, (16, 32)).float()
    before = x.cumsum(1) - x
    nested = sum((j + 1) * before[:, j] * (x.amax(1) + j) for j in range(3))
    expected = w @ (torch.arange(32) % 5 - 2.0) + (before.sum(1) + nested)[:, None]
    y = run(text, x.to(DEVICE), w.to(DEVICE, torch.bfloat16))
    assert torch.equal(y.cpu(), expected)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx90a", "gfx942"])
def test_a_dot_that_goes_on_from_another_is_one_longer_dot(target):
    header = "kernel k(a: bf16[M, 96], b: bf16[N, 96]) -> (y: f32[M, N]) { y[m, n] = "
    pieces = """{
      let total = 0.0
      for i < 3 { total = dot(k < 32 from total: a[m, 32*i + k], b[n, 32*i + k]) }
      return total
    } }"""
    a, b = randn(5, 96), randn(20, 96)
    a[1, 40] = torch.inf
    assert_same_bits(
        isobit.kernel(header + pieces).reference(a, b, target=target),
        isobit.kernel(header + "dot(k: a[m, k], b[n, k]) }").reference(a, b, target=target),
    )


def test_exp2_bf16_is_correctly_rounded_all_over_its_grid():
    grid = np.arange(-130 * 1024, 130 * 1024) / 1024
    # Rounding through f32 is safe, as no power is near a tie.
    powers = torch.tensor(np.where(grid < -126, 0, np.exp2(grid))).float().bfloat16().to(DEVICE)
    text = "kernel k(x: f32[dyn N]) -> (y: bf16[N]) { y[i] = exp2_bf16(x[i]) }"
    for offset in (0, 0.4 / 1024, -0.4 / 1024):
        assert_same_bits(run(text, tensor(grid + offset, torch.float32)), powers)
    y = isobit.kernel(text)(tensor([-torch.inf, torch.inf, -1e30, 1e30, torch.nan]))
    assert y[:4].tolist() == [0, torch.inf, 0, torch.inf]
    assert y[4].isnan()


def test_the_new_words_are_still_names():
    text = """
    kernel k(from: f32[N]) -> (y: f32[N]) {
      y[i] = { let for = from[i]  for = for + 1.0  for j < 2 { for = for * 2.0 }  return for }
    }"""
    assert run(text, tensor([1.0, 2.0])).tolist() == [8, 12]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("{ let a = 0  for j < 3 { a = x[j] }  return f32(a) }", "starts as a whole number"),
        ("{ for j < 3 { j = 1 }  return 0.0 }", "`j` can't be assigned to"),
        ("{ let a = 0.0  return { a = 1.0  return a } }", "`a` can't be assigned to"),
        ("{ for j < 3 { let a = 1.0 }  return a }", "unknown name `a`"),
        ("{ let a = 0.0  let a = 1.0  return a }", "`a` is already defined"),
        ("{ let a = 0.0  for j < x[0] { a = 1.0 }  return a }", "whole number|integer"),
        ("{ let a = 0  for j < 3 { a = top(j, k: x[k]) }  return f32(a) }", "`top` can't depend"),
        ("{ let a = 0.0 }", "expected"),
        ("{ " + "for j < 1 { " * 300, "nests more than"),
    ],
)
def test_a_bad_block_is_refused(value, message):
    with pytest.raises(isobit.CompileError, match=message):
        isobit.kernel(f"kernel k(x: f32[4]) -> (y: f32[4]) {{ y[i] = {value} }}")(torch.ones(4))
