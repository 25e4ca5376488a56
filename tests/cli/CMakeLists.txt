add_dependencies(cli_test isobit_cli)
