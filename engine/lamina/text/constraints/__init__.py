"""Grammars, schemas and scripts, as a mask over the vocabulary for each next token."""

from lamina.text.constraints.compiler import Constraints
from lamina.text.constraints.lark import lark_of
from lamina.text.constraints.matcher import Matcher
from lamina.text.constraints.schema import json_rule

__all__ = ["Constraints", "Matcher", "json_rule", "lark_of"]
