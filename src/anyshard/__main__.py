from anyshard.cli import main

main()
