import copy
import io
import pickle

import pytest
import torch
from torch import nn

from qnets import ClippedArray, QuantDense


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = ClippedArray(torch.zeros(3, 4))

    def forward(self, x):
        return x @ self.weight.T


def reloaded(module, **options):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    module.load_state_dict(torch.load(file, weights_only=True), **options)
    return module


def test_it_is_clipped_when_made_and_leaves_its_source_alone():
    source = torch.tensor([-3.0, 0.5, 3])
    assert ClippedArray(source).tolist() == [-1, 0.5, 1]
    assert source.tolist() == [-3, 0.5, 3]
    with pytest.raises(ValueError, match="lo below hi"):
        ClippedArray(source, 1, -1)


@pytest.mark.parametrize("make", [Own, lambda: QuantDense(4, 3)])
@pytest.mark.parametrize(
    "change",
    [
        lambda m: m,
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        reloaded,
        lambda m: reloaded(m, assign=True),
        lambda m: m.double(),
        lambda m: m.to("meta").to_empty(device="cpu"),
        lambda m: copy.deepcopy(reloaded(m, assign=True)),
        lambda m: torch.export.export(m, (torch.ones(2, 4),)).module(),
    ],
)
def test_clipping_survives(make, change):
    weight = (module := change(make())).weight
    weight.detach().fill_(0.9)
    weight.grad = -torch.ones_like(weight)
    torch.optim.SGD(module.parameters(), lr=1).step()
    assert (weight == 1).all()


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Adagrad", "NAdam", "Rprop", "LBFGS"])
def test_any_optimizer_clips_the_values_and_not_the_gradients(name):
    weight = copy.deepcopy(ClippedArray(torch.tensor([0.9, 0.1]), 0, 1))
    optimizer = getattr(torch.optim, name)([weight], lr=1)

    def loss():
        weight.grad = torch.tensor([-5.0, 5])
        return 5 * (weight[1] - weight[0]).detach()

    optimizer.step(loss)
    assert weight.tolist() == [1, 0]
    assert weight.grad.tolist() == [-5, 5]


def test_a_users_module_compiles():
    module, x = Own(), torch.ones(2, 4)
    torch.compile(module, fullgraph=True, backend="aot_eager")(x).sum().backward()
    torch.optim.SGD(module.parameters(), lr=9).step()
    assert (module.weight == -1).all()
