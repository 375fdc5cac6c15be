"""The weighted majority vote that combines the outputs of a threshold cascade."""

from idkrun.jit import compile_kernel


@compile_kernel(_nrt=False)
def add_vote(leading_label: int, margin: float, label: int, weight: float) -> tuple[int, float]:
    """Return the leading label and its margin after a vote of `weight` for `label`.

    This is one step of the Boyer-Moore majority vote, with weights. A tie goes to `label`.
    """
    if label == leading_label:
        return leading_label, margin + weight
    if weight >= margin:
        return label, weight - margin
    return leading_label, margin - weight
