"""Hydra sweeps: job records, the summary, cross-validation, and the papers' tables."""
