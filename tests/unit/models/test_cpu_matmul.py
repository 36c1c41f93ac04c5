import copy

import pytest
import torch

from opsd.models.layers import cpu_matmul


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(1, 7), (5, 7), (2, 3, 7), (1, 0, 7), (7,)])
@pytest.mark.parametrize(("bias", "trains"), [(True, True), (False, True), (True, False)])
def test_values_and_gradients_equal_a_plain_layers(monkeypatch, shape, bias, trains):
    monkeypatch.setattr(cpu_matmul, "_onednn_is_faster", lambda: True)
    torch.manual_seed(0)
    plain = torch.nn.Linear(7, 4, bias).requires_grad_(trains)
    cpu_matmul.speed_up_linear_layers(fast := copy.deepcopy(plain))
    assert type(fast) is not type(plain)
    inputs = torch.randn(*shape[:-1], 14)[..., ::2].requires_grad_()  # not contiguous

    def results(layer):
        output = layer(inputs)
        return output, torch.autograd.grad(output.sin().sum(), [inputs, *(layer.parameters() if trains else ())])

    torch.testing.assert_close(results(fast), results(plain))
    with torch.no_grad():
        torch.testing.assert_close(fast(inputs), plain(inputs))
