"""LoRA adapters and control vectors, as pytrees to create, train, load and save."""

import contextlib
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from lamina.errors import LaminaError
from lamina.home import expanded
from lamina.loading import Checkpoint, open_checkpoint
from lamina.loading.adapters import gguf_files
from lamina.loading.adapters.base import EMBEDDING, BaseModel, Factors
from lamina.loading.settings import file_error
from lamina.models.module import Module
lazy from lamina.loading.adapters.peft import read_peft

MAX_RANK = 4096
PathLike = str | os.PathLike[str]


class LowRank(Module):
    """A matrix changes by `scale * b @ a`. The scale is static, so an optimizer leaves it alone."""

    settings = ("scale",)

    def __init__(self, a: Float[Any, "rank columns"], b: Float[Any, "rows rank"], scale: float = 1.0) -> None:
        self.a, self.b, self.scale = a, b, float(scale)


class LoRA(Module):
    """`matrices` has GGUF's names, such as `blk.0.attn_q.weight`, and its order of rows."""

    settings = ("architecture",)

    def __init__(self, matrices: Mapping[str, LowRank], architecture: str) -> None:
        self.matrices, self.architecture = dict(matrices), architecture

    @classmethod
    def create(
        cls,
        model: Any,
        rank: int = 8,
        targets: str | Iterable[str] = ("attn_q", "attn_v"),
        *,
        alpha: float | None = None,
        key: jax.Array | int = 0,
    ) -> LoRA:
        """One that changes nothing yet. A target is `attn_q` for every layer, or `blk.3.attn_q` for one.

        The scale is `alpha / rank`, and by default 1.
        """
        base, matrices = base_of(model), dict[str, LowRank]()
        if not isinstance(rank, numbers.Integral) or not 1 <= rank <= MAX_RANK:
            raise LaminaError(f"the rank must be an integer from 1 to {MAX_RANK}, not {rank!r:.40}")
        if alpha is not None and not (isinstance(alpha, numbers.Real) and math.isfinite(alpha)):
            raise LaminaError(f"alpha must be a finite number, not {alpha!r:.40}")
        key = jax.random.key(key) if isinstance(key, int | np.integer) else key
        for index, name in enumerate(
            _matching(base, [targets] if isinstance(targets, str) else targets or ())
        ):
            rows, columns = base.shapes[name]
            own_key, limit = jax.random.fold_in(key, index), columns**-0.5
            a, b = jnp.zeros((rank, columns), jnp.float32), jnp.zeros((rows, rank), jnp.float32)
            if name == EMBEDDING:  # the factor that comes first is the random one
                b = jax.random.normal(own_key, b.shape, b.dtype)
            else:
                a = jax.random.uniform(own_key, a.shape, a.dtype, -limit, limit)
            matrices[name] = LowRank(a, b, 1.0 if alpha is None else alpha / rank)
        return cls(matrices, base.architecture)

    @classmethod
    def load(cls, path: PathLike, model: Any = None) -> LoRA:
        """Read a GGUF adapter or a PEFT folder, and check that it fits the model, which a folder needs.

        The model is an `LLM`, its weights, or a source that `lamina.load` takes.
        """
        base = None if model is None else base_of(model)
        with _reading(path) as found:
            if not _is_peft(found):
                architecture, factors = gguf_files.read_lora(found)
            elif base is None:
                raise file_error(path, "a PEFT adapter needs its model, as in LoRA.load(path, model)")
            else:
                architecture, factors = base.architecture, read_peft(found, base)
        lora = cls({name: LowRank(*parts) for name, parts in factors.items()}, architecture)
        lora.check(base, path)
        check_finite(lora, path)
        return lora

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """As a GGUF adapter in float32, which llama.cpp reads too."""
        self.check(None, path)
        check_finite(self, path)
        factors = {name: self.factors(name) for name in self.matrices}
        gguf_files.write_lora(path, self.architecture, factors, overwrite)

    def factors(self, name: str) -> Factors:
        """On the host, in float32."""
        one = self.matrices[name]
        return Factors(np.asarray(one.a, np.float32), np.asarray(one.b, np.float32), one.scale)

    def delta(self, name: str, rows: range | None = None) -> np.ndarray:
        """float32[rows, columns]: what is added to a matrix, or to some of its rows."""
        a, b, scale = self.factors(name)
        return (np.float32(scale) * (b if rows is None else b[rows.start : rows.stop])) @ a

    def check(self, base: BaseModel | None, label: PathLike = "the adapter") -> None:
        """Shapes only, so it works while tracing."""
        if not self.matrices:
            raise file_error(label, "it adapts no matrix")
        if base and self.architecture != base.architecture:
            raise file_error(label, f"it is for {self.architecture}, but the model is {base.architecture}")
        for name, one in self.matrices.items():
            a, b = one.a.shape, one.b.shape
            if "_exps." in name:
                raise file_error(label, f"it adapts {name}, but adapters for experts are not implemented")
            if len(a) != 2 or len(b) != 2 or a[0] != b[1] or not 1 <= a[0] <= MAX_RANK:
                raise file_error(label, f"{name} has factors {a} and {b}, with no common rank to {MAX_RANK}")
            if not math.isfinite(one.scale):
                raise file_error(label, f"{name} has the scale {one.scale}")
            if base and base.shapes.get(name) != (b[0], a[1]):
                theirs = (
                    f"the model's is {base.shapes[name]}"
                    if name in base.shapes
                    else "the model has none to adapt"
                )
                raise file_error(label, f"its {name} is {b[0], a[1]}, but {theirs}; is it for another base?")

    def __repr__(self) -> str:
        roles = sorted({name.split(".")[-2] for name in self.matrices if "." in name})
        return f"<LoRA for {self.architecture}: {len(self.matrices)} matrices ({', '.join(roles)})>"


class ControlVector(Module):
    """Row `i` is added to the residual after block `i`. Layers past the last row get nothing."""

    def __init__(self, directions: Float[Any, "layers width"]) -> None:
        self.directions = directions

    @classmethod
    def load(cls, path: PathLike, model: Any = None) -> ControlVector:
        """Read llama.cpp's file, and check that it fits the model."""
        with _reading(path) as found:
            control = cls(gguf_files.read_control(found))
        control.check(None if model is None else base_of(model), path)
        check_finite(control, path)
        return control

    def save(self, path: PathLike, model_hint: str = "llama", *, overwrite: bool = False) -> None:
        """As llama.cpp's file, which has no place for row 0."""
        self.check(None, path)
        check_finite(self, path)
        gguf_files.write_control(path, np.asarray(self.directions, np.float32), model_hint, overwrite)

    def only(self, first: int, last: int | None = None) -> ControlVector:
        """With zeros outside the layers from `first` to `last`, both included."""
        layers = np.arange(len(self.directions))[:, None]
        if last is not None and last < first:
            raise LaminaError(f"the layers {first}-{last} run backwards")
        if not 0 <= first < len(layers):
            raise LaminaError(f"first is {first}, but the vector's layers are 0 to {len(layers) - 1}")
        kept = (layers >= first) & (layers <= (len(layers) if last is None else last))
        return ControlVector(jnp.where(kept, self.directions, 0))

    def check(self, base: BaseModel | None, label: PathLike = "the control vector") -> None:
        shape: tuple[int, ...] = getattr(self.directions, "shape", ())
        if len(shape) != 2 or 0 in shape:
            raise file_error(label, f"directions must be an array of [layers, width], not of {shape}")
        if base and (shape[0] > base.layers or shape[1] != base.width):
            raise file_error(
                label,
                f"it has {shape[0]} layers of {shape[1]}, but the model has {base.layers} of {base.width}",
            )

    def __repr__(self) -> str:
        return f"<ControlVector: {getattr(self.directions, 'shape', self.directions)}>"


def load_adapter(path: PathLike, base: BaseModel) -> LoRA | ControlVector:
    """Whichever kind the file holds."""
    with _reading(path) as found:
        is_control = not _is_peft(found) and gguf_files.holds_control(found)
    return (ControlVector if is_control else LoRA).load(path, base)


def base_of(model: Any) -> BaseModel:
    """Of an `LLM`, its weights, a checkpoint or a source."""
    if isinstance(model, str | os.PathLike):
        model = open_checkpoint(model)
    if isinstance(model, Checkpoint):
        return BaseModel.of(model)
    if not isinstance(base := getattr(getattr(model, "model", model), "base", model), BaseModel):
        raise LaminaError(f"a model is needed, not {type(model).__name__}")
    return base


def check_finite(adapter: LoRA | ControlVector, label: PathLike) -> None:
    for place, values in jax.tree.leaves_with_path(adapter):
        if not np.isfinite(np.asarray(values, np.float32)).all():
            raise file_error(label, f"{jax.tree_util.keystr(place)[1:]} holds NaN or infinity")


def _is_peft(path: Path) -> bool:
    return path.is_dir() or path.suffix in (".safetensors", ".json")


def _matching(base: BaseModel, targets: Iterable[str]) -> list[str]:
    names: set[str] = set()
    for target in targets:
        ending = f".{str(target).removesuffix('.weight')}.weight"
        if not (found := {name for name in base.shapes if f".{name}".endswith(ending)}):
            roles = ", ".join(sorted({name.split(".")[-2] for name in base.shapes}))
            raise LaminaError(f"the model has no matrix {target!r:.60}; the targets are {roles}")
        names |= found
    if not names:
        raise LaminaError("an adapter needs at least one target")
    return sorted(names)


@contextlib.contextmanager
def _reading(path: PathLike) -> Iterator[Path]:
    if not isinstance(path, str | os.PathLike):
        raise LaminaError(f"a path is needed, not {type(path).__name__}")
    try:
        yield expanded(path)
    except OSError as error:
        raise file_error(path, f"cannot read it: {error.strerror or error}") from error
