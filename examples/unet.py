"""Trains a binary U-Net to find a digit's pixels among scraps of other digits, freezes it, and plots its masks."""

import argparse

import torch
from torch import nn

import qnets
from qnets import QuantConv, QuantConvTranspose, Sign

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--rows", type=int, default=3000)
args = parser.parse_args()
torch.manual_seed(0)


def cluttered(digits):
    clean = images = digits.x / 255
    for _ in range(8):
        top, left = torch.randint(22, (2, len(clean), 1, 1, 1))
        ys, xs = torch.arange(28)[:, None] - top, torch.arange(28) - left
        others = clean[torch.randperm(len(clean))].roll(torch.randint(28, (2,)).tolist(), (2, 3))
        images = images.maximum(others * ((ys >= 0) & (ys < 7) & (xs >= 0) & (xs < 7)))
    return qnets.data.Batches(images + 0.2 * torch.randn_like(images), clean > 0.5, 32)


class UNet(nn.Module):
    """All weights are binary, and so are all activations between the image and the logits."""

    def __init__(self, width=32):
        super().__init__()
        binary = {"weight_quantizer": Sign()}
        self.stem = QuantConv(1, width, 3, padding=1, **binary)
        self.down = QuantConv(width, width, 3, padding=1, pool=2, **binary)
        self.bottom = nn.Sequential(
            QuantConv(width, 2 * width, 3, padding=1, pool=2, **binary),
            QuantConv(2 * width, 2 * width, 3, padding=1, **binary),
            QuantConvTranspose(2 * width, width, 2, stride=2, **binary),
        )
        self.up = QuantConvTranspose(2 * width, width, 2, stride=2, **binary)
        self.head = QuantConv(2 * width, 1, 3, padding=1, output_quantizer=None, **binary)

    def forward(self, x):
        full = self.stem(x)
        half = self.down(full)
        half = torch.cat([half, self.bottom(half)], 1)
        return self.head(torch.cat([full, self.up(half)], 1))


def iou(logits, masks):
    found, masks = logits > 0, masks > 0
    return ((found & masks).sum((1, 2, 3)) / (found | masks).sum((1, 2, 3))).mean()


train, test = qnets.data.mnist_sample()
train, test = cluttered(train.sample(args.rows)), cluttered(test.sample(500))
model = UNet()
history = qnets.train_model(model, train, test, epochs=args.epochs, metrics={"iou": iou}, train_rows=500)
qnets.plots.save(qnets.plots.metric_curves(history, "iou", "Binary U-Net"), "unet.png")

packed = qnets.freeze(model, test.x)
figures = qnets.evaluate(packed, test, metrics={"iou": iou})
print(f"Packed, {packed.nbytes:,} bytes: {figures}\nA threshold on the image has iou {iou(test.x - 0.5, test.y):.3f}")
rows = [test.x[:8].clamp(0, 1), qnets.predict(packed, test.x[:8])[:, None], test.y[:8]]
qnets.plots.save(qnets.plots.image_grid(torch.cat(rows)), "unet-masks.png")
print("Wrote unet.png, and unet-masks.png with the images, the predicted masks and the true ones")
