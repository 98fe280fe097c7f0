"""llama.cpp's GBNF as llguidance's Lark, with the same language."""

from lamina.text.constraints.gbnf.writer import lark_from_gbnf

__all__ = ["lark_from_gbnf"]
