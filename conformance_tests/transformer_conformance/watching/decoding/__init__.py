"""The checks of a decoding loop."""
