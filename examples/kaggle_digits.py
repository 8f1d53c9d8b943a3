"""Trains a binary CNN on the CSV files of Kaggle's Digit Recognizer, and writes a submission."""

import argparse

import torch

import qnets
from qnets.files import replacing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", help="train.csv, with the columns label, pixel0, ..., pixel783")
parser.add_argument("test", help="test.csv, with the same but no label")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", default="submission.csv")
args = parser.parse_args()

try:
    train, validation = qnets.data.digits_csv(args.train, batch_size=64).split(0.2, seed=args.seed)
    unlabelled = qnets.data.digit_images_csv(args.test)
except (OSError, ValueError) as error:
    parser.exit(1, f"{error}\n")
images, labels = next(iter(validation))
qnets.plots.save(qnets.plots.image_grid(images[:16], labels), "digits.png")

torch.manual_seed(args.seed)
model = qnets.models.mnist_cnn()
print(qnets.summary(model, images))
history = qnets.train_model(model, train, validation, epochs=args.epochs)
print(f"Validation accuracy: {history.test_acc[-1]:.2%} on {validation.rows:,} held-out digits")

predictions = qnets.predict(qnets.freeze(model, images), unlabelled).tolist()
with replacing(args.output) as file:
    file.write("".join(["ImageId,Label\n", *(f"{row},{label}\n" for row, label in enumerate(predictions, 1))]).encode())
print(f"Wrote {args.output} and digits.png")
