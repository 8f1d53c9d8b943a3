"""Ready networks, conversion of float models, and summaries."""

from qnets.models.convert import quantize
from qnets.models.networks import baseline_cnn, baseline_mlp, binarynet, mlp, mnist_cnn
from qnets.models.residual import resnet, small_cifar
from qnets.models.summary import Summary, summary

__all__ = ["Summary", "baseline_cnn", "baseline_mlp", "binarynet", "mlp", "mnist_cnn", "quantize", "resnet", "small_cifar", "summary"]
