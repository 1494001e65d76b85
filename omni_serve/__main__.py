from omni_serve.cli.main import main

main()
