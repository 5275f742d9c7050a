from opledger.cli.main import main

main()
