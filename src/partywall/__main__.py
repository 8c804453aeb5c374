from partywall.cli import main

main()
