isobit_embed(isobit_templates templates *.kern *.cuh selftest.txt)
