"""Video loaders for vLLM. They go through its own entry point and registry, and patch nothing."""
