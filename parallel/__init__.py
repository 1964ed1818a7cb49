"""Where it is computed: transforms that spread a model over a mesh of ranks."""
