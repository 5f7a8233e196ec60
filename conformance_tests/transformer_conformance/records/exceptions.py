"""The ways in which a check can end other than by passing."""

import opcode
from typing import Any


class Violation(Exception):
    """The implementation breaks the requirement under test.

    `excuse` says why this case lies outside what MUST holds on. `detail` gives the numbers.
    `fault` is the catalogue's name for it, where the observation itself is the diagnosis.
    `errors` is each element's error, as a multiple of its budget.
    """

    def __init__(
        self,
        message: str,
        detail: str = "",
        *,
        excuse: str = "",
        fault: str = "",
        errors: Any = None,
    ) -> None:
        super().__init__(message)
        self.errors = errors
        self.message, self.detail, self.excuse, self.fault = message, detail, excuse, fault


class Raised(Violation):
    """The implementation raised an exception, or gave a result of the wrong shape."""

    @property
    def is_fatal(self) -> bool:
        """Whether it called `exit()`, which no way of calling it excuses."""
        return isinstance(self.__cause__, SystemExit)


class NoSuchSetting(AttributeError):
    """The code asked the suite's stand-in for its configuration for something that this lacks."""


def was_raised_on_purpose(error: BaseException) -> bool:
    """By a `raise` or an `assert`, and not by an operation that went wrong."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return bool(
        trace and trace.tb_frame.f_code.co_code[trace.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
    )


class Uninformative(Exception):
    """The case could not have shown a fault, so it is not counted."""


class WrongParameters(Uninformative):
    """The parameters are not the spec's: a finding for one check, and an obstacle to the rest."""

    def __init__(self, fault: str) -> None:
        super().__init__("GEN-7 must hold first")
        self.fault = fault


class Unverifiable(Exception):
    """The suite cannot tell how to call the component. The message says what to supply."""
