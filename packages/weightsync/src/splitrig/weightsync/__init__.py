"""Write and apply slime's delta checkpoints, and add /pull_weights to stock SGLang."""
