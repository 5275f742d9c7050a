"""What a user names as one side of a comparison: a directory, a snapshot, a stack, or a snapshot's stack."""

from dataclasses import dataclass
from pathlib import Path

from opledger.core.errors import InputError
from opledger.core.stack import pick_stack, stacks_like
from opledger.documents.paths import user_path
from opledger.simulators.tensorcast.lookup.tables import stack_directories
from opledger.storage import snapshots
from opledger.storage.store import Store


@dataclass(frozen=True)
class Side:
    """The old or the new side of a comparison: the directories of its stacks, by name.

    `origin` names the snapshot or directory that holds them. `one_stack` means that the user named a single stack,
    which may then be compared with a stack of another name.
    """

    origin: str
    stacks: dict[str, Path]
    one_stack: bool

    def describe(self, stack: str | None) -> str:
        if stack and self.stacks[stack] == user_path(self.origin).resolve():
            return self.origin
        return f"{stack or 'no such stack'} in {self.origin}"

    def narrowed(self, stack: str) -> "Side":
        """This side with one stack alone. `stack` is its whole name, or a part that no other stack's name has."""
        name = pick_stack(stack, self.stacks, self.origin)
        return Side(self.origin, {name: self.stacks[name]}, one_stack=True)


def side_named(text: str, store: Store) -> Side:
    if user_path(text).is_dir():
        stacks = stack_directories(user_path(text))
        return Side(text, stacks, one_stack=len(stacks) == 1)
    names = snapshot_names(store)
    if not names:
        other = "" if text in ("current", "previous") else f"{text} is not a directory, and "
        raise InputError(f"{other}the store {store.location} has no snapshot")
    snapshot, _, stack = text.partition(":")
    now = snapshots.current(store) or names[-1]
    if snapshot == "previous" and now not in names[1:]:
        raise InputError(f"the current snapshot, {now}, is the oldest; there is nothing to compare it with")
    aliases = {"current": now, "previous": names[names.index(now) - 1] if now in names else ""}
    snapshot = aliases.get(snapshot, snapshot)
    if snapshot not in names:
        snapshot, stack = now, text
    side = Side(f"snapshot {snapshot}", stack_directories(store.snapshots / snapshot), one_stack=False)
    if stack == text and not stacks_like(text, side.stacks):
        raise InputError(
            f"{text} is not a directory, a snapshot (the newest are {', '.join(reversed(names[-3:]))}) "
            f"or a stack ({', '.join(side.stacks)})"
        )
    return side.narrowed(stack) if stack else side


def snapshot_names(store: Store) -> list[str]:
    """The store's snapshots that have not been pruned, oldest first."""
    return [entry["snapshot"] for entry in snapshots.history(store) if (store.snapshots / entry["snapshot"]).is_dir()]


def pairs(old: Side, new: Side) -> list[tuple[str | None, str | None]]:
    """Which stack is compared with which. None stands for a stack that one side lacks."""
    if not old.one_stack and not new.one_stack:
        names = sorted({*old.stacks, *new.stacks})
        return [(name if name in old.stacks else None, name if name in new.stacks else None) for name in names]
    if len(old.stacks) > 1:
        old = old.narrowed(*new.stacks)
    if len(new.stacks) > 1:
        new = new.narrowed(*old.stacks)
    return list(zip(old.stacks, new.stacks, strict=True))
