"""Drusen and lens dust simulated on real fundus images, with exact masks."""

from drusen.data.simulation.painting import paint_dust, paint_patch, paint_plaque, simulate

__all__ = ["paint_dust", "paint_patch", "paint_plaque", "simulate"]
