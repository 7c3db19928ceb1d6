"""Images and videos from the engine, in the forms that hosts ask for."""
