"""Plan, start, break and grow SGLang prefill/decode fleets."""
