"""Faster forms of the operations and of frozen graphs: a folder for each kind of device."""
