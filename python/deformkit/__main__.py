from deformkit.cli import main

main()
