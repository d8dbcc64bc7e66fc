"""Scans, and loops that Python unrolled."""
