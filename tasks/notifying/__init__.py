"""Telling the owner of a run or a night that needs attention. See docs/notifications.md."""
