"""The members of a group agree through the store on the numbers and tags of its process sets.

They ask when they like, and other ranks never hear of it. A number is never used twice, while a
tag is free again once its group has been released.
"""

from __future__ import annotations

import contextlib

import torch.distributed as dist

# Each group has two tags. With the default group's, they stay below the replay's.
MOST_GROUPS = 16382


def tag_of_group(number: int) -> int:
    """The default group's number is 0."""
    return (number - 1) % MOST_GROUPS + 1 if number else 0


def tag_of_pairs(number: int) -> int:
    """Of the group with this number. One serves all its pairs, since no two share a link."""
    return MOST_GROUPS + 1 + tag_of_group(number)


class SetNumbers:
    def __init__(self, store: dist.Store) -> None:
        self._store = dist.PrefixStore("sets", store)

    def for_pair(self, name: str) -> int:
        return self._agree(name, self._store.add("count", 1))

    def for_group(self, name: str) -> int:
        """Each member offers a number whose tag is free, and the first offer holds."""
        for _ in range(MOST_GROUPS):
            if agreed := self._store.compare_set(f"number/{name}", "", ""):
                return int(agreed)
            offer = self._store.add("count", 1)
            if self._swap_holder(offer, "", str(offer)) == str(offer):
                if (number := self._agree(name, offer)) != offer:
                    self._swap_holder(offer, str(offer), "")
                return number
        raise RuntimeError(
            f"a job can have at most {MOST_GROUPS} subgroups at a time; destroy some of them"
        )

    def free(self, name: str, number: int) -> None:
        """Once all members have released the set. Each of them may."""
        with contextlib.suppress(RuntimeError):  # the store may have gone, or may not delete
            self._swap_holder(number, str(number), "")
            self._store.delete_key(f"number/{name}")

    def _agree(self, name: str, offer: int) -> int:
        return int(self._store.compare_set(f"number/{name}", "", str(offer)))

    def _swap_holder(self, number: int, expected: str, new: str) -> str:
        return self._store.compare_set(f"tag/{tag_of_group(number)}", expected, new).decode()
