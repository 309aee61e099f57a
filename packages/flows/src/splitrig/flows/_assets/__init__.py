"""What a run reads: models, prompts and GSM8K."""
