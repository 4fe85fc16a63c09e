"""How the bundled weights are made. docs/model-card.md has the commands."""
