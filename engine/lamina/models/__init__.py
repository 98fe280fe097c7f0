"""Model families, as Flax NNX modules over `lamina_ops`."""
