"""Readers of data files. A row that cannot be read is an error that names it."""
