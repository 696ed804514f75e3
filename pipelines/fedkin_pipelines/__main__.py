from fedkin_pipelines.cli import main

main()
