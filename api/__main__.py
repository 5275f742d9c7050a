from opledger.cli.main import script

script()
