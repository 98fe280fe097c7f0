"""Other engines' programs, and how Lamina takes turns with them."""

import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    folder: Path
    threads: int
    settings: tuple[str, ...]  # flags to try. A row keeps those that were best in its first turn

    def command(self, program: str, model: Path, setting: str, *flags: object) -> list[object]:
        return [
            self.folder.resolve() / program,
            "-m",
            model.resolve(),
            "-t",
            self.threads,
            *setting.split(),
            *flags,
        ]


def run(*command: object, **environment: str) -> str:
    """Both streams, as forks differ in which they print to."""
    with tempfile.TemporaryDirectory() as folder:  # some write a log where they run
        done = subprocess.run(
            list(map(str, command)),
            capture_output=True,
            errors="replace",
            check=True,
            cwd=folder,
            env=os.environ | environment,
        )
    return done.stdout + done.stderr


class Table:
    """Prints each row as it is done. Turns alternate, so that drift in speed treats all alike."""

    def __init__(self, peers: Sequence[Peer], turns: int) -> None:
        self.peers, self.turns = peers, turns
        names = " | ".join(f"{peer.name} | Ratio" for peer in peers)
        print(f"| Row | Lamina | {names} | Note |\n|---|--:|{'--:|--:|' * len(peers)}---|")

    def compare(
        self,
        name: str,
        ours: Callable[[], float],
        theirs: Callable[[Peer, str], float | None],
        note: Callable[[float], str] = lambda figure: "",
        lower_is_better: bool = False,
    ) -> None:
        """`theirs` gives None for a peer that has no part in the row. A ratio above 1 favours Lamina."""
        own, others = list[float](), {peer: list[float]() for peer in self.peers}
        settings = {peer: peer.settings for peer in self.peers}
        for _ in range(self.turns):
            own.append(ours())
            for peer, figures in others.items():
                tried = [(figure, one) for one in settings[peer] if (figure := _attempt(theirs, peer, one))]
                if tried:
                    figure, best = (min if lower_is_better else max)(tried)
                    figures.append(figure)
                    settings[peer] = (best,)
        cells = [cell for figures in others.values() for cell in _cells(own, figures, lower_is_better)]
        figure = statistics.median(own)
        print(f"| {name} | {figure:.4g} | {' | '.join(cells)} | {note(figure)} |", flush=True)


def _attempt(theirs: Callable[[Peer, str], float | None], peer: Peer, setting: str) -> float | None:
    """A model that one peer cannot load must not cost the rest of a run."""
    try:
        return theirs(peer, setting)
    except subprocess.CalledProcessError as error:
        print(f"{peer.name} {setting} failed: {error.stderr[-300:]}", file=sys.stderr)
        return None


def _cells(ours: list[float], theirs: list[float], inverted: bool) -> tuple[str, str]:
    if not theirs:
        return "", ""
    ratios = [(own / other) ** (-1 if inverted else 1) for own, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(theirs):.4g}", spread(ratios)


def spread(ratios: list[float]) -> str:
    extremes = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}{extremes}"
