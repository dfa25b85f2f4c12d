"""Pretrain object detectors on unlabelled images."""

__version__ = "0.2.0"
