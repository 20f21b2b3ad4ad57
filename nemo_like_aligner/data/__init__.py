"""Reading records from files, and converting them to batches of tokens."""
