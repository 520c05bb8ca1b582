from paceline._cli.app import main

main()
