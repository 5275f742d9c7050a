"""This process's part in a scheduler's job: to lead it as node 0, or to serve node 0."""

import os
from dataclasses import dataclass, field

from opledger.collectors.jobs.follower import follow
from opledger.collectors.jobs.leader import Leader
from opledger.collectors.jobs.link import SECRET
from opledger.collectors.jobs.place import Place, place_in


@dataclass(frozen=True)
class Part:
    place: Place
    secret: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> "Part":
        """It removes the secret from the environment, so that no program that this one starts inherits it."""
        return cls(place_in(os.environ), os.environ.pop(SECRET, "").strip())

    def lead(self, patience_s: float) -> Leader:
        return Leader(self.place, self.secret, patience_s)

    def follow(self, patience_s: float) -> tuple[int, str]:
        return follow(self.place, self.secret, patience_s)
