"""Checking a capture's files against what a YAML profile expects of them."""

from opledger.collectors.captures.checks.engine import check_capture

__all__ = ["check_capture"]
