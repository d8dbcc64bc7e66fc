"""Disjoint sets."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

Member = TypeVar("Member", bound=Hashable)


class Families(Generic[Member]):
    def __init__(self) -> None:
        self._parents: dict[Member, Member] = {}

    def head(self, member: Member) -> Member:
        path = []
        while member in self._parents:
            path.append(member)
            member = self._parents[member]
        self._parents.update(dict.fromkeys(path, member))
        return member

    def join(self, first: Member, *others: Member) -> None:
        """The head of `first` stays the head."""
        head = self.head(first)
        for other in map(self.head, others):
            if other != head:
                self._parents[other] = head
