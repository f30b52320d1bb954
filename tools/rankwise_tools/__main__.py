from rankwise_tools.cli import main

main()
