"""Plots each quantizer's forward rule, and the gradient that passes back through it."""

import torch
from matplotlib.figure import Figure

import qnets

GALLERY = {
    "Sign()": qnets.Sign(),
    "Sign(PolynomialSTE())": qnets.Sign(qnets.PolynomialSTE()),
    "Sign(SwishSTE())": qnets.Sign(qnets.SwishSTE()),
    "Sign(StochasticSTE()), mean": qnets.Sign(qnets.StochasticSTE()),
    "Heaviside()": qnets.Heaviside(),
    "Binarize(0.5)": qnets.Binarize(0.5),
    "Ternary(0.5)": qnets.Ternary(0.5),
    "DoReFa(2)": qnets.DoReFa(2),
    "Scaled(Sign())": qnets.Scaled(qnets.Sign()),
    "AdaptiveTernary()": qnets.AdaptiveTernary(),
    "AbsMean()": qnets.AbsMean(),
    "DoReFaWeights(2)": qnets.DoReFaWeights(2),
}

torch.manual_seed(0)
ticks = torch.linspace(-2.5, 2.5, 500)
figure = Figure(figsize=(10, 6.5), layout="constrained")
for axis, (name, quantizer) in zip(figure.subplots(3, 4, sharex=True).flat, GALLERY.items(), strict=True):
    x = ticks.repeat(1000, 1).requires_grad_()  # many rows, so that noise averages out
    y = quantizer(x)
    y.sum().backward()
    axis.plot(ticks, y.detach().mean(0), label="forward")
    axis.plot(ticks, x.grad[0], "--", label="gradient")
    axis.set_title(name, fontsize=10)
    axis.grid(alpha=0.3)
figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=2)
qnets.plots.save(figure, "quantizers.png")
print("Wrote quantizers.png")
