"""`--device`, for `qnets bench` and `qnets predict`."""

import numpy as np
import pytest
import torch

import qnets
from qnets import gpu_arrays
from qnets.cli import main


@pytest.fixture(autouse=True)
def files(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.randn(20, 8)
    qnets.freeze(tiny, x).save("net.qnet")
    np.savetxt("rows.csv", x, delimiter=",", header=",".join("abcdefgh"), comments="")


@pytest.mark.parametrize("card", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_gpu_predicts_alike_and_is_timed(card, capsys, monkeypatch):
    sent, send = [], gpu_arrays.OnGpu.send
    if card == "stand-in":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
        send = lambda self, x: torch.tensor(x)  # noqa: E731
    monkeypatch.setattr(gpu_arrays.OnGpu, "send", lambda self, x: sent.append(len(x)) or send(self, x))
    assert main(["predict", "net.qnet", "rows.csv"]) == 0
    expected = capsys.readouterr().out
    assert main(["predict", "net.qnet", "rows.csv", "--device", "cuda"]) == 0
    assert capsys.readouterr().out == expected
    assert main(["bench", "net.qnet", "--batch-size", "3", "--device", "cuda:0"]) == 0
    assert f"batch 3, {torch.cuda.get_device_name(0)}:" in capsys.readouterr().out
    assert sent == [20, 3]


def test_a_device_that_is_not_there_is_named(capsys):
    assert main(["bench", "net.qnet", "--device", "cuda:99"]) == 1
    assert "cannot run on cuda:99" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["predict", "net.qnet", "rows.csv", "--device", "gpu"])
    assert "expected cpu, cuda" in capsys.readouterr().err
