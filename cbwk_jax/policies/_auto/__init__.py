"""`auto`, the recommended policy. Start reading at `rule.py`."""
