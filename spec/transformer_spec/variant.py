"""What a named variant is."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from transformer_spec.errors import InputError

Choice = str | float
Choices = Mapping[str, Choice]


@dataclass(frozen=True)
class Variant:
    """`default` is the spec's choice. A variant without `values` takes any number from 0 up."""

    name: str
    summary: str
    default: Choice
    values: Mapping[str, str] = field(default_factory=dict)

    def parse(self, value: object) -> Choice:
        text = str(value)
        if text in self.values:
            return text
        if self.values:
            raise InputError(f"{self.name} is one of {', '.join(self.values)}, not {text!r}")
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not 0 <= number < math.inf:
            raise InputError(f"{self.name} is a number, 0 or more, not {text!r}")
        return number


def choice(name: str, summary: str, values: Mapping[str, str]) -> Variant:
    """The first of `values` is the spec's."""
    return Variant(name, summary, next(iter(values)), values)
