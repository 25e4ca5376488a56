"""The plugins that run an engine's MoE layers or whole model on isobit, under ISOBIT_ENGINE."""
