"""How the projections of an attention module are laid out."""

import itertools
from dataclasses import dataclass

ORDERS = [" ".join(order) for order in itertools.permutations(("role", "head", "feature"))]


@dataclass(frozen=True)
class Arrangement:
    roles: str = "qkv"
    """In the order in which the code uses them."""
    order: str = ORDERS[0]
    """Of the columns of all the input matrices side by side, the slowest axis first."""
    apart: int | None = None
    """The role, first or last, that has a block of its own, where only the other two are fused."""
    heads_first: bool = True
    """In the rows of W^O."""
    transposed: tuple[bool, bool] = (True, True)
    """Whether square input and output matrices multiply from the left."""
