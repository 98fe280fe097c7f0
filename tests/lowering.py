"""Lowers a function for a device that this machine does not have."""

import jax

DEVICES = {
    "gpu-wgmma": ("cuda", ("NVIDIA H100 80GB HBM3", 132, "gpu")),
    "gpu-mma": ("cuda", ("NVIDIA A100-SXM4-80GB", 108, "gpu")),
    "tpu": ("tpu", ("TPU v5 lite", 1, "tpu")),
}


def lower(function, implementation, *arguments):
    """The StableHLO text. Lowering refuses tile shapes that the interpreters let pass."""
    platform, device = DEVICES[implementation]
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(*device))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
