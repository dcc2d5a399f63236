import pytest
import torch


@pytest.fixture
def undrawn(monkeypatch):
    """Models start as zeros, since it takes seconds to draw what a checkpoint then replaces."""
    for name in ("uniform_", "normal_", "erfinv_"):
        monkeypatch.setattr(torch.Tensor, name, lambda self, *_, **__: self.zero_())
