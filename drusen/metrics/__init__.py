"""Pixel-level, image-level and clinical metrics, and their bootstrap intervals."""
