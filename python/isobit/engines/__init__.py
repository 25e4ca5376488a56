"""The plugins that run a serving engine's MoE layers on isobit. ISOBIT_ENGINE turns them on."""
