"""Data for causal language models: chats, completions, plain text and ready token ids."""
