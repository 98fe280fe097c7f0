"""llama.cpp's own grammar matcher, called through libllama, and texts to ask it about.

To record its verdicts anew: `python tests/text/llama_grammar.py LIBLLAMA FOLDER_OF_GRAMMARS`.
"""

import ctypes
import json
import random
import string
import sys
from pathlib import Path

RECORDED = Path(__file__).parents[1] / "recorded" / "gbnf.json"
# Each would lose texts to a greedy lexer. They recurse, so none can be one lexeme.
TRAPS = [
    'root ::= w "s" | "(" root ")"\nw ::= [a-z]+',
    'root ::= ("a" | "abc") ("bd" | "(" root ")")',
    'root ::= n n | "(" root ")"\nn ::= [0-9]{1,2}',
    'root ::= ("a" "é"?) ("è" | "(" root ")")',  # é and è start with the same byte
    'root ::= ws "[" ws root? ws "]" ws\nws ::= ([ \\n] ws)?',
    'root ::= item ("," root)?\nitem ::= [a-z]* | "(" root ")"',
    'root ::= "x" [] [^]  "y"{ 2 , } [+-] [z-a0\\x41-\\u0043\\]]? .{0} # a comment\nunused ::= "z"',
    'root ::= "old"\r\nroot ::=\n  "ab"+? |\n  | "\\"\\\\\\t" [^\\U00000061-z]',
]


class LlamaCpp:
    """These functions are C++'s, since the C interface wants a model."""

    def __init__(self, library):
        library = ctypes.CDLL(str(library))

        def function(name, result, *arguments):
            return ctypes.CFUNCTYPE(result, *arguments)((name, library))

        pointer, text, size = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t
        name = "_Z23llama_grammar_init_implPK11llama_vocabPKcS3_bPS3_mPKim"
        self._new = function(name, pointer, pointer, text, text, ctypes.c_bool, pointer, size, pointer, size)
        self._accept = function("_Z20llama_grammar_acceptP13llama_grammarj", None, pointer, ctypes.c_uint32)
        self._stacks = function("_Z24llama_grammar_get_stacksP13llama_grammar", pointer, pointer)
        self._free = function("_Z23llama_grammar_free_implP13llama_grammar", None, pointer)

    def judge(self, grammar, text):
        """`accepted`, `unfinished`, `rejected`, or `refused` for a grammar that it does not take."""
        if not (matcher := self._new(None, grammar.encode(), b"root", False, None, 0, None, 0)):
            return "refused"
        for char in text:
            self._accept(matcher, ord(char))
        vector = ctypes.c_size_t * 3  # a std::vector: its start, its end and the end of its room
        start, end, _ = vector.from_address(self._stacks(matcher))
        stacks = [vector.from_address(at)[:2] for at in range(start, end, ctypes.sizeof(vector))]
        self._free(matcher)
        if not stacks:
            return "rejected"
        return "accepted" if any(first == last for first, last in stacks) else "unfinished"

    def verdicts(self, grammar, walks, length=40, alphabet=None, seed=0):
        """Texts from random walks that llama.cpp steers, and small changes to them, with its verdicts."""
        rng = random.Random(seed)
        alphabet = alphabet or sorted({*grammar, *string.printable, *"éè語あア\u2028\x85🦒"})
        syntax = [char for char in alphabet if not char.isalnum()] or alphabet
        texts = set()
        for _ in range(walks):
            text, whole = "", []
            for step in range(length):
                # Late in a walk, closing marks go first, so that it has a chance to end.
                first = rng.sample('"}]);\n', 6) if rng.random() < step / length else []
                order = [*first, *rng.choices(syntax, k=2), *rng.sample(alphabet, len(alphabet))]
                verdicts = ((char, self.judge(grammar, text + char)) for char in order)
                char, verdict = next((pair for pair in verdicts if pair[1] != "rejected"), ("", None))
                if not char:
                    break
                text += char
                whole += [text] * (verdict == "accepted")
            for base in [whole[-1], rng.choice(whole)] if whole else [text]:
                at, other = rng.randint(0, len(base)), rng.choice(alphabet)
                texts |= {base, base[:at], base[:at] + base[at + 1 :], base[:at] + other + base[at:]}
        return {text: self.judge(grammar, text) == "accepted" for text in sorted(texts)}


def record(library, folder):
    llama = LlamaCpp(library)
    grammars = {path.name: path.read_text("utf-8") for path in sorted(Path(folder).glob("*.gbnf"))}
    lines = []
    for name, grammar in (grammars | {trap: trap for trap in TRAPS}).items():
        verdicts = llama.verdicts(grammar, walks=6, length=12 if name in TRAPS else 40)
        lines.append(f"{json.dumps(name)}: {json.dumps(verdicts)}")
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(*sys.argv[1:])
