"""Binding the parts of recurrent models, whose conventions are too few to need probes apart."""
