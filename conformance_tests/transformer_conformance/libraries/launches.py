"""How Triton's kernels are to be launched, and what was seen of them."""

from dataclasses import dataclass, field


class OutOfBounds(IndexError):
    """The access was not made. The arguments are what happened, and where."""


class Unsupported(RuntimeError):
    """The interpreter cannot run the kernel, which is no evidence against it."""


@dataclass
class Launches:
    seed: int = 0
    """Chooses among the configurations of an autotuned kernel."""
    finds_races: bool = False
    is_sampled: bool = False
    """Whether to run only a few programs along each axis of the grid."""

    count: int = 0
    configurations: int = 1
    """The most that an autotuned kernel had to choose from."""
    integers: set[int] = field(default_factory=set)
    """Those among the arguments."""
    has_atomics: bool = False
    rounds_to_half: bool = False
    race: str = ""
    """Where one program changed what another had stored."""
