from offsweep.cli.app import main

main()
