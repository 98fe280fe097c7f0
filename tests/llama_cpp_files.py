"""llama.cpp's binary multiple-choice file, as its source describes it."""

import itertools
import struct


def multiple_choice_bytes(tasks):
    """Each task is a question, its answers and their labels."""

    def string(text):
        return struct.pack("<I", len(text.encode())) + text.encode()

    bodies = [
        string(question)
        + struct.pack("<I", len(answers))
        + b"".join(map(string, answers))
        + struct.pack(f"<{len(labels)}iI", *labels, 0)
        for question, answers, labels in tasks
    ]
    offsets = itertools.accumulate(map(len, bodies[:-1]), initial=4 + 4 * len(tasks))
    return struct.pack(f"<I{len(tasks)}I", len(tasks), *offsets) + b"".join(bodies)
