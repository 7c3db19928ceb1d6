"""Video loaders for vLLM, through its entry point. Nothing changes until one of them is named."""
