from branchfit.cli.app import main

main()
