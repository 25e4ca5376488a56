"""A whole model on isobit. `_decoder` says what its step computes, and transformers, the engines
and `isobit replay` all run that one description. `records` is the format that replay reads."""
