from kernq.cli import main

main()
