isobit_embed(isobit_models models *.jsonc)
