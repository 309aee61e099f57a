"""The probe that refuses a hand-off in every way."""
