"""The one pipeline from image to prediction, for validation, `evaluate`, `predict` and the API."""
