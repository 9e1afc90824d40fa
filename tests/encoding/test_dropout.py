import pytest
import torch

from marginal_abuse.encoding.encoder import QuickDropout


def test_it_drops_its_share_keeps_the_mean_and_follows_torchs_seed():
    dropout, ones = QuickDropout(0.1), torch.ones(301, 333)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.004)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)
    assert not torch.equal(first, second)
    assert torch.equal(dropout.eval()(ones), ones)
