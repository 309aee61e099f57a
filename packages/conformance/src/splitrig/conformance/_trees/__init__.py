"""Other trees of SGLang than the one under test: where they come from, and how they differ."""
