"""Times whole training steps (forward, cross entropy, backward, AdamW) in several engines."""
