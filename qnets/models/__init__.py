"""Ready networks, conversion of float models, and summaries."""

from qnets.models.convert import quantize
from qnets.models.counting import Summary, summary
from qnets.models.networks import baseline_cnn, baseline_mlp, binarynet, mlp, mnist_cnn
from qnets.models.residual import resnet, small_cifar

__all__ = [
    "Summary",
    "baseline_cnn",
    "baseline_mlp",
    "binarynet",
    "mlp",
    "mnist_cnn",
    "quantize",
    "resnet",
    "small_cifar",
    "summary",
]
