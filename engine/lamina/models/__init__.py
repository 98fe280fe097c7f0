"""Model families, as pytrees of layers over `lamina_ops`."""
