"""Users' networks: model files, checkpoints and heads."""
