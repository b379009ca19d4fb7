from oodguard.cli import main

main()
