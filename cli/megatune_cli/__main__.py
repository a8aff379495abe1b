from megatune_cli.main import main

main()
