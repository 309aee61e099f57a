"""``pd_perf``: whether one SGLang serves more slowly than another."""
