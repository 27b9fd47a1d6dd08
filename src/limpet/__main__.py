from limpet.cli import main

main()
