"""Implementations behind the spec's protocols, as registered targets of `tspec verify`."""
