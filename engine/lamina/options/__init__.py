"""Every option, declared once for Python and the command line."""

from lamina.options.generate import ChatOptions, GenerateOptions
from lamina.options.load import LoadOptions
from lamina.options.parsing import invalid_option, parse
from lamina.options.speed import SpeedOptions

__all__ = ["ChatOptions", "GenerateOptions", "LoadOptions", "SpeedOptions", "invalid_option", "parse"]
