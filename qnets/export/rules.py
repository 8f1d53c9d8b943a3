"""A dense ternary network as m-of-n rules."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnets.checks import Feature
from qnets.engine import PackedModel
from qnets.engine.inputs import checked_input
from qnets.export.common import composed, graph_of, is_scaling, refusal, spacing
from qnets.files import StrPath, replacing
from qnets.graph import Dense, Graph, Node, Reshape, Threshold, reference
from qnets.levels import is_signs


@dataclass(frozen=True)
class Test:
    """feature ≥ threshold, which is false for a missing value."""

    feature: int
    threshold: float


@dataclass(frozen=True)
class Count:
    """How many of some facts are as stated. A fact is a `Test` or a `Rule`."""

    facts: tuple[tuple["Test | Rule", bool], ...]

    def negated(self) -> "Count":
        return Count(tuple((fact, not truth) for fact, truth in self.facts))


@dataclass(frozen=True, eq=False)
class Rule:
    """Holds when at least `least` of its count's facts are as stated."""

    name: str
    least: int
    count: Count


@dataclass(frozen=True)
class Score:
    """step·count + base"""

    count: Count
    step: float
    base: float


@dataclass
class Rules:
    """Rules, then a score for each output. Printing shows them, and calling evaluates them on a batch."""

    graph: Graph
    features: Sequence[str]
    rules: list[Rule]
    scores: list[Score]
    scaling: list[Node]

    def __call__(self, x: Any) -> np.ndarray:
        rows = checked_input(self.graph, x).reshape(len(x), len(self.features))
        if not (self.graph.missing or np.isfinite(rows).all()):
            raise ValueError("the input holds NaN or an infinity")
        truths: dict[Rule, np.ndarray] = {}

        def counted(count: Count) -> np.ndarray:
            found = (
                (truths[fact] if isinstance(fact, Rule) else rows[:, fact.feature] >= fact.threshold) == truth
                for fact, truth in count.facts
            )
            return sum(found, np.zeros(len(rows)))

        for rule in self.rules:
            truths[rule] = counted(rule.count) >= rule.least
        y = np.stack([score.step * counted(score.count) + score.base for score in self.scores], 1).astype(np.float32)
        for node in self.scaling:
            y = reference.apply(node, y)
        return y

    def __repr__(self) -> str:
        lines = [self._rule(rule) for rule in self.rules]
        scale, shift = composed(self.scaling, len(self.scores))
        for index, score in enumerate(self.scores):
            step, base = score.step * scale[index], score.base * scale[index] + shift[index]
            name = self.graph.classes[index] if self.graph.classes else str(index)
            lines.append(f"score({_word(name)}) = {base:.6g} + {step:.6g} * how many of {self._facts(score.count)}")
        return "\n".join(lines)

    def _rule(self, rule: Rule) -> str:
        facts = len(rule.count.facts)
        if not 0 < rule.least <= facts:
            return f"{rule.name} = {'always' if rule.least <= 0 else 'never'}"
        return f"{rule.name} = at least {rule.least} of {self._facts(rule.count)}"

    def _facts(self, count: Count) -> str:
        # Wrapped between facts only: their own spaces are non-breaking until then.
        facts = ", ".join(self._fact(*fact).replace(" ", "\0") for fact in count.facts)
        lines = textwrap.wrap(facts, 100, break_long_words=False, break_on_hyphens=False)
        return "\n    ".join([f"these {len(count.facts)}:", *lines]).replace("\0", " ")

    def _fact(self, fact: Test | Rule, truth: bool) -> str:
        if isinstance(fact, Rule):
            return fact.name if truth else f"not {fact.name}"
        name = _word(self.features[fact.feature])
        if fact.threshold == -np.inf:
            return f"{name} is {'known' if truth else 'missing'}"
        # The shortest of the two equal forms: "> 0" reads better than ">= 1.2e-38".
        below = np.nextafter(np.float32(fact.threshold), np.float32(-np.inf))
        below *= abs(below) >= np.finfo(np.float32).tiny
        forms = [(">=", "<", np.float32(fact.threshold)), (">", "<=", below)]
        holds, fails, number = min(forms, key=lambda form: len(str(form[2])))
        if truth or not self.graph.missing:
            return f"{name} {holds if truth else fails} {number!s}"
        return f"not {name} {holds} {number!s}"  # which a missing value satisfies too


def _word(name: str) -> str:
    return name if name.replace("_", "").replace(" ", "").isalnum() else repr(name)


def to_rules(packed: PackedModel, path: StrPath | None = None, *, features: Sequence[Feature] | None = None) -> Rules:
    """The rules of a dense network whose inputs and hidden units are quantized, and whose weights are −1, 0 or 1.

    Args:
        packed: The network.
        path: A text file to write them to.
        features: The inputs' names; by default the model's own, or else x0, x1, …
    """
    graph = graph_of(packed)
    size = graph.values[0].size
    if features is None:
        features = graph.features or [f"x{index}" for index in range(size)]
    names = ["=".join(name) if isinstance(name, tuple) else str(name) for name in features]
    if len(names) != size:
        raise ValueError(f"expected {size} feature names, got {len(names)}")
    rules = Rules(graph, names, [], [], [])
    layers = 0
    for number, node in enumerate(graph.nodes):
        if node.inputs != (number,):
            raise refusal(node, "rules", "the layers must follow one another, with no branches")
        positions = graph.values[number].positions
        if isinstance(node, Threshold) and not rules.scaling and (positions == 1 or not rules.scores):
            layers += bool(rules.scores)
            rules.scores = _fired(node, rules, f"h{layers}") if rules.scores else _tested(node, positions)
        elif isinstance(node, Dense) and graph.values[number].levels and is_signs(node.levels):
            rules.scores = [_summed(weights, rules.scores) for weights in node.weight_values]
        elif is_scaling(node) and rules.scores and len(graph.values[number].shape) == 1:
            rules.scaling.append(node)
        elif not (isinstance(node, Reshape) and len(node.shape) == 1):
            raise refusal(node, "rules", "only dense layers with quantized inputs and weights of −1, 0 or 1 are rules")
    if not rules.scores:
        raise refusal(graph.nodes[-1], "rules", "nothing in the network is quantized")
    if path is not None:
        with replacing(path) as file:
            file.write(f"{rules}\n".encode())
    return rules


def _step(node: Node) -> float:
    if (step := spacing(getattr(node, "levels", ()))) is None:
        raise refusal(node, "rules", "its levels are not evenly spaced")
    return step


def _tested(node: Threshold, positions: int) -> list[Score]:
    """A quantized input counts the tests that its feature passes."""
    return [
        Score(
            Count(tuple((Test(channel // node.repeat * positions + position, float(t)), not falling) for t in cuts)),
            _step(node),
            node.levels[0],
        )
        for channel, (cuts, falling) in enumerate(zip(node.thresholds.T, node.falling, strict=True))
        for position in range(positions)
    ]


def _summed(weights: np.ndarray, inputs: list[Score]) -> Score:
    """Subtracting a count is counting its negations, less their number."""
    facts: list[tuple[Test | Rule, bool]] = []
    base = 0.0
    for index in np.flatnonzero(weights):
        term, adds = inputs[index], weights[index] > 0
        facts += (term.count if adds else term.count.negated()).facts
        base += term.base if adds else -term.base - term.step * len(term.count.facts)
    return Score(Count(tuple(facts)), inputs[0].step, base)


def _fired(node: Threshold, rules: Rules, prefix: str) -> list[Score]:
    """Adds a rule for each of a hidden layer's thresholds. A unit counts those of its rules that hold."""
    units = []
    for channel, (cuts, falling) in enumerate(zip(node.thresholds.T, node.falling, strict=True)):
        score, own = rules.scores[channel // node.repeat], []
        facts = len(score.count.facts)
        sums = (score.step * np.arange(facts + 1) + score.base).astype(np.float32)
        for index, least in enumerate(np.searchsorted(sums, cuts).tolist()):
            name = f"{prefix}_{channel}" + (f"_{index}" if len(cuts) > 1 else "")
            own.append(
                Rule(name, facts - least + 1, score.count.negated()) if falling else Rule(name, least, score.count)
            )
        rules.rules += own
        units.append(Score(Count(tuple((rule, True) for rule in own)), _step(node), node.levels[0]))
    return units
