"""Winograd's convolution against the direct sum."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from eraselab.utils import winograd

sizes = st.integers(1, 13)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.tuples(sizes, sizes, sizes, sizes), sizes, st.sampled_from([1, 3, 20, 256]))
@torch.no_grad()
def test_it_equals_the_direct_sum_at_any_size_and_in_any_parts(shape, outputs, at_once):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(shape[1], outputs, 3, padding=1), torch.randn(shape)
    assert winograd.fits(layer)
    with patch.object(winograd, "TILES_AT_ONCE", at_once):
        ours = winograd.convolve(x, winograd.evaluated(layer.weight), layer.bias)
    torch.testing.assert_close(ours.double(), layer.double()(x.double()), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "change",
    [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"bias": False}, {"padding_mode": "circular"}],
)
def test_other_convolutions_do_not_fit(change):
    assert not winograd.fits(nn.Conv2d(2, 2, 3, **{"padding": 1} | change))
