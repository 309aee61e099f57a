"""The ``slime`` profile: slime's test_qwen3_4B_external_pd.py, on the user's installation."""
