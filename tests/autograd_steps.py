"""Which operations made a tensor, for tests that must reach a kernel."""


def steps_behind(tensor):
    """The names of all of autograd's nodes behind it."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (step := waiting.pop()) and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return {step.name() for step in seen}
