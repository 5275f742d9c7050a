"""The check engine: what a YAML profile expects, held against a capture's files."""

from opledger.collectors.captures.checks.engine import check_capture

__all__ = ["check_capture"]
