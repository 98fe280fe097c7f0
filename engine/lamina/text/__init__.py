"""Text in and out: tokenizers and chat templates."""

from lamina.text.messages import Message
from lamina.text.streaming import StreamDecoder
from lamina.text.tokenizer import Tokenizer

__all__ = ["Message", "StreamDecoder", "Tokenizer"]
