"""Detectors that predict a set from queries: Deformable DETR and RF-DETR."""
