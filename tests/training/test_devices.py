"""Device placement: on the meta device, where mixing devices or reading a value fails, and on a GPU if there is one."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import qnets
from qnets.layers import inspection
from qnets.training import devices
from qnets.training.arguments import optimizer_and_scheduler
from qnets.training.epoch import Stepper
from qnets.training.meter import Meter
from qnets.training.ranks import ALONE

META = torch.device("meta")


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("build", [qnets.models.mlp, qnets.models.mnist_cnn])
def test_an_epoch_stays_on_the_device_and_reads_back_once(build, resident, digits, monkeypatch):
    reads = []
    monkeypatch.setattr(Meter, "read", lambda meter, ranks=ALONE: reads.append(meter.rows) or (0, 0, meter.rows))
    model, data = build().to(META), digits[0].sample(300).augmented()
    optimizer, teacher = torch.optim.Adam(model.parameters()), qnets.Teacher(build(False).to(META))
    stepper = Stepper(model, model, optimizer, None, cross_entropy, teacher, META, False, ALONE)
    stepper.run_epoch(data.to(META) if resident else data, len(data), 1, tqdm(disable=True))
    assert reads == [300]


def test_a_users_optimizer_state_follows_the_model(tiny, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # keeps parameters, as CUDA does
    optimizer = torch.optim.Adam(tiny.parameters())
    tiny(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer_and_scheduler(tiny.to(META), optimizer, None, None, 1)
    assert {state["exp_avg"].device for state in optimizer.state.values()} == {META}


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda:0"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_prefers_cuda_then_mps(cuda, mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert str(devices.choose_device()) == expected


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize(
    ("options", "gains"),
    [
        ({}, False),
        ({"input_quantizer": qnets.Sign(), "output_quantizer": None}, False),
        ({"output_quantizer": None}, True),
        ({"weight_quantizer": None}, True),
    ],
)
def test_a_cpu_uses_autocast_only_for_float_convolutions(options, gains, has_bfloat16, digits, monkeypatch):
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda _: has_bfloat16)
    model, seen = torch.nn.Sequential(qnets.QuantConv(1, 10, 28, **options), torch.nn.Flatten()), set()
    model.register_forward_pre_hook(lambda *_: seen.add(torch.is_autocast_enabled("cpu")))
    qnets.train_model(model, digits[0].sample(16), epochs=1, device="cpu")
    assert (True in seen) == (gains and has_bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("streamed", [False, True])
def test_the_whole_path_on_cuda(digits, streamed, tmp_path):
    model, (train, test) = qnets.models.mnist_cnn(), digits
    history = qnets.train_model(
        model, list(train) if streamed else train.augmented(flip=False), test, epochs=3, checkpoint=tmp_path / "run.pt"
    )
    assert model[1].weight.is_cuda
    assert qnets.accuracy(model, test) == history.test_acc[-1] > 0.85
    x, y = (part.cuda() for part in next(iter(test)))
    packed = qnets.freeze(model, x)
    assert packed(x).is_cuda
    assert qnets.accuracy(packed, test) == pytest.approx(history.test_acc[-1], abs=0.005)
    assert qnets.summary(model, x).parameters[1] > 0
    assert len(qnets.plots.image_grid(x, y).axes) == 64


def test_turning_tf32_off_leaves_both_of_torchs_flags_readable(monkeypatch):
    monkeypatch.setattr(inspection, "device_of", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.amp, "is_autocast_available", lambda _: False)
    with inspection.evaluating(None):
        assert not torch.backends.cudnn.allow_tf32
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert torch.backends.cudnn.allow_tf32
