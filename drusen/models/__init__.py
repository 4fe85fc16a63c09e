"""Plain torch modules with whole-image inference, their registry and the checkpoint format."""
