"""The `history` key of the configuration. docs/history.md and docs/economy.md describe each key."""

from typing import Annotated

from pydantic import Field

from opledger.documents.durations import Duration
from opledger.documents.strict_yaml import Schema


class History(Schema):
    check: bool = True
    min_change: Annotated[float, Field(gt=0, lt=1)] = 0.05
    max_age: Duration = 30 * 86400.0
    canary: Annotated[float, Field(ge=0, le=1)] = 0.05
