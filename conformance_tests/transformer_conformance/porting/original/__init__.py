"""A port beside the model that it was ported from. Both are observed, so no names are mapped."""
