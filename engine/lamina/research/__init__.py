"""Tools for looking inside a model, and for changing it."""
