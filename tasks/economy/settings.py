"""The `history` key of the configuration."""

from opledger.documents.strict_yaml import Schema


class History(Schema):
    pass
