"""Compiled functions as files that run without their source."""

from tracer.artifacts.artifact import load
from tracer.artifacts.container import ArtifactError
from tracer.artifacts.exporting import CustomCallWarning, export

__all__ = ["ArtifactError", "CustomCallWarning", "export", "load"]
