from toolgym_cli.main import main

main()
