"""Keeps joining results and tuned values that were stored under a former name.

Commit c9ebe1e named a plugin, and the results for a user's network or data, by a hash that every
comment changed. Such a name can be computed again as long as the user's files are as they were.
`run.json` then records it, so that it is still known once they have gained a comment. The same
goes for the names of networks from before these covered what the code builds.
"""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Names:
    former: dict[str, str] = field(default_factory=dict)
    """Today's name for each former one that is in use."""
    in_results: Collection[str] = ()
    """The data set names and sources that the result folder has."""
    tuned_text: str = ""
    """The file of tuned values."""

    def choose(self, name: str, *formers: str) -> str:
        """The name under which the result folder knows this thing.

        A former name may fit several of today's. It stays with the first that has claimed it.
        """
        for former in (former for former in formers if former and former != name):
            self.former.update({old: name for old, new in self.former.items() if new == former})
            if former in self.in_results or former in self.tuned_text:
                self.former.setdefault(former, name)
        return next((known for known in self.aliases(name) if known in self.in_results), name)

    def aliases(self, name: str) -> list[str]:
        """All names of the same thing, with today's first."""
        today = self.former.get(name, name)
        return [today, *(old for old, new in self.former.items() if new == today)]
