"""SGLang and its router."""
