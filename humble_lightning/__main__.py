from humble_lightning.cli import main

main()
