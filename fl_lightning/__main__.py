from fl_lightning.cli import main

main()
