"""A plan as a `shard_map`. Nothing here is differentiated: derivatives come from the original."""

from sharding.emission.boundary import emit, padded

__all__ = ["emit", "padded"]
