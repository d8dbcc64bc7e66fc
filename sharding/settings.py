"""An `SpmdConfig` that version 0.1.0 pickled looks for its partition rules under this name."""

from sharding.config.settings import PartitionRule

__all__ = ["PartitionRule"]
