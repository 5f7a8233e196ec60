"""The ways in which a check can end other than by passing."""


class Violation(Exception):
    """The implementation breaks the requirement under test.

    `excuse` says why this case lies outside what MUST holds on. `detail` gives the numbers.
    """

    def __init__(self, message: str, detail: str = "", *, excuse: str = "") -> None:
        super().__init__(message)
        self.message, self.detail, self.excuse = message, detail, excuse


class Raised(Violation):
    """The implementation raised an exception."""


class Uninformative(Exception):
    """The case could not have shown a fault, so it is not counted."""


class WrongParameters(Uninformative):
    """The parameters are not the spec's: a finding for one check, and an obstacle to the rest."""

    def __init__(self, fault: str) -> None:
        super().__init__("GEN-7 must hold first")
        self.fault = fault


class Unverifiable(Exception):
    """The suite cannot tell how to call the component. The message says what to supply."""
